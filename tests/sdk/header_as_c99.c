#include <tenon/driver.h>

size_t RuntimeSizeInC(void) { return sizeof(TenonRuntime); }
