pkg_check_modules(CUNIT REQUIRED IMPORTED_TARGET cunit)
include(Schedule.cmake)

add_library(test-suite STATIC support/suite.c)
target_link_libraries(test-suite PUBLIC PkgConfig::CUNIT)

# Registers a command as a test. Exit status 77 means that it skipped, and said why.
function(gda_add_test name)
  gda_add_scheduled_test(${name} ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
  if(GDA_SANITIZE)
    set_tests_properties(${name} PROPERTIES TIMEOUT 900)
  endif()
  # A sanitizer's usual status, 1, would pass for a failure that a test expects.
  set_property(TEST ${name} PROPERTY ENVIRONMENT_MODIFICATION
    "ASAN_OPTIONS=string_append::exitcode=66"
    "UBSAN_OPTIONS=string_append::exitcode=66:print_stacktrace=1"
    "XDG_STATE_HOME=set:${PROJECT_BINARY_DIR}/state" # for the records of the tests' jobs
    "PYTHONPATH=path_list_prepend:${PROJECT_SOURCE_DIR}/tests/support")
endfunction()

# gda_add_suite(NAME SOURCES ... LIBRARIES ...) builds the CUnit program test-NAME and registers it.
function(gda_add_suite name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(test-${name} ${ARG_SOURCES})
  target_link_libraries(test-${name} PRIVATE test-suite ${ARG_LIBRARIES})
  gda_add_test(${name} test-${name})
endfunction()

add_library(test-ranks STATIC support/ranks.c)
target_link_libraries(test-ranks PUBLIC test-suite gdactl-ctrl dataplane-base Threads::Threads)

add_subdirectory(nic)
add_subdirectory(softroce)
add_subdirectory(dataplane)
add_subdirectory(conformance)
add_subdirectory(collectives)
add_subdirectory(experts)
add_subdirectory(engine)
add_subdirectory(agent)
add_subdirectory(cli)
add_subdirectory(fuzz)
add_subdirectory(topology)
add_subdirectory(install)
add_subdirectory(bench)
add_subdirectory(job)
add_subdirectory(observe)
add_subdirectory(docs)
add_subdirectory(rdma)
add_subdirectory(nccl)
add_subdirectory(python)
add_subdirectory(triton)
add_subdirectory(layout)
add_subdirectory(ordering)
add_subdirectory(device_code)
add_subdirectory(compat)

# The builds that leave tests out would have patterns to spare.
if(NOT GDA_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  gda_check_schedule()
endif()
