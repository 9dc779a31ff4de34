cmake_minimum_required(VERSION 3.15)
project(tenon_mychip C)

# The project has its own copy of the header, so it builds with no Tenon installed.
find_package(Tenon 1 CONFIG REQUIRED HINTS "${PROJECT_SOURCE_DIR}/tenon-sdk")

add_library(tenon_mychip SHARED mychip.c)
target_link_libraries(tenon_mychip PRIVATE Tenon::driver)
target_compile_options(tenon_mychip PRIVATE -Wall -Wextra -Wno-unused-parameter)
# A driver exports tenon_driver() and nothing else.
set_target_properties(tenon_mychip PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)

# Where pyproject.toml's entry point looks for it.
install(TARGETS tenon_mychip LIBRARY DESTINATION tenon_driver_mychip)
