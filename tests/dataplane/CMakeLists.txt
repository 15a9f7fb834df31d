add_library(test-stage STATIC stage.c ${PROJECT_SOURCE_DIR}/dataplane/memory/ranges.c)
target_link_libraries(test-stage PUBLIC test-ranks bench-check dataplane-policy)

# Builds test-NAME from NAME.c, and runs it in each of the given "MEMORY-RANKS" ways.
# The CASES, if any, are the only ones to run.
function(add_ranks_suite name)
  cmake_parse_arguments(suite "" "" CASES ${ARGN})
  string(REPLACE - _ source ${name}.c)
  add_executable(test-${name} ${source})
  target_link_libraries(test-${name} PRIVATE test-stage)
  foreach(way ${suite_UNPARSED_ARGUMENTS})
    string(REPLACE - ";" arguments ${way})
    set(wrapper)
    if(way STREQUAL gpu-processes)
      set(wrapper ${PROJECT_SOURCE_DIR}/tests/support/with-mps)
    endif()
    gda_add_test(${name}-${way} ${wrapper} $<TARGET_FILE:test-${name}> ${arguments}
      ${suite_CASES})
    if(way MATCHES ^gpu)
      set_tests_properties(${name}-${way} PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
    endif()
  endforeach()
endfunction()

set(ALL_WAYS host-threads host-processes gpu-threads gpu-processes)
add_ranks_suite(lifetime ${ALL_WAYS})
add_ranks_suite(buffers ${ALL_WAYS})
add_ranks_suite(peer-access gpu-threads gpu-processes CASES the_setting_puts_staging_in_host_memory
  ranks_need_not_share_a_pid_namespace)

add_subdirectory(runtime)
