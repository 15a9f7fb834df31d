cmake_minimum_required(VERSION 3.22)
project(gdactl VERSION 0.1.0 LANGUAGES C
  DESCRIPTION "GPU-initiated, kernel-bypass communication")

option(GDA_WERROR "Treat warnings as errors" OFF)
option(GDA_TOOLS "Build ctrl and the command. Without them, only libc is needed" ON)
set(GDA_SANITIZE "" CACHE STRING "Sanitizers, as given to -fsanitize=")

include(contrib/cmake/Flags.cmake)
include(contrib/cmake/Gpu.cmake)

pkg_check_modules(ANY_CUNIT QUIET cunit)
option(GDA_TESTS "Build the tests, which need CUnit and the tools" ${ANY_CUNIT_FOUND})

add_subdirectory(devkernels)
add_subdirectory(dataplane)
if(GDA_TOOLS)
  add_subdirectory(ctrl)
  add_subdirectory(cli)
endif()
include(contrib/cmake/Install.cmake)
if(GDA_TOOLS)
  add_subdirectory(contrib/nccl)
endif()

if(GDA_TOOLS AND GDA_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
