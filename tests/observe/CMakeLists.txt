gda_add_suite(observe-units SOURCES units.c LIBRARIES cli-core)

add_executable(observed-rank rank.c)
target_link_libraries(observed-rank PRIVATE gdactl-ctrl dataplane-base)

function(add_observe_test name)
  gda_add_test(observe-${name} ${wrapper} /usr/bin/python3 -B
    ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py $<TARGET_FILE:gdactl> $<TARGET_FILE:observed-rank>)
  set_property(TEST observe-${name} APPEND PROPERTY ENVIRONMENT_MODIFICATION
    PYTHONPATH=path_list_append:${PROJECT_SOURCE_DIR}/tests/job)
endfunction()

add_observe_test(trace)
if(NOT GDA_SANITIZE STREQUAL thread)
  add_observe_test(waits)
endif()
if(NOT GDA_SANITIZE)
  add_observe_test(hosts)
endif()

set(wrapper ${PROJECT_SOURCE_DIR}/tests/support/with-mps)
add_observe_test(gpu)
set_tests_properties(observe-gpu PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
