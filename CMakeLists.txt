cmake_minimum_required(VERSION 3.22)
project(gdactl VERSION 0.1.0 LANGUAGES C)

option(GDA_WERROR "Treat warnings as errors" OFF)
option(GDA_TESTS "Build the tests" ON)
set(GDA_SANITIZE "" CACHE STRING "Sanitizers, as given to -fsanitize=")

include(contrib/cmake/Flags.cmake)
include(contrib/cmake/Gpu.cmake)

add_subdirectory(devkernels)
add_subdirectory(dataplane)
add_subdirectory(ctrl)
add_subdirectory(cli)

if(GDA_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
