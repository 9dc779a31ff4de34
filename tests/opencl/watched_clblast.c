// Stands in front of CLBlast, and ends the process if two threads are inside it at once. CLBlast
// itself crashes then, but only by chance.
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <threads.h>

#define PARAMETERS                                                                            \
  int layout, int a_form, int b_form, size_t m, size_t n, size_t k, float alpha, void *a,     \
      size_t a_first, size_t a_pitch, size_t a_step, void *b, size_t b_first, size_t b_pitch, \
      size_t b_step, float beta, void *c, size_t c_first, size_t c_pitch, size_t c_step,      \
      size_t count, void *queue, void *event

int CLBlastSgemmStridedBatched(PARAMETERS) {
  static atomic_int inside, calls;
  if (inside++ > 0) {
    fputs("two threads are inside CLBlast\n", stderr);
    _Exit(1);
  }
  // Gives the other thread the time to arrive.
  if (calls++ == 0) thrd_sleep(&(struct timespec){.tv_nsec = 300000000}, NULL);
  int (*real)(PARAMETERS) = dlsym(dlopen(CLBLAST, RTLD_NOW), __func__);
  const int status =
      real(layout, a_form, b_form, m, n, k, alpha, a, a_first, a_pitch, a_step, b, b_first, b_pitch,
           b_step, beta, c, c_first, c_pitch, c_step, count, queue, event);
  --inside;
  return status;
}
