gda_add_suite(bench-reference SOURCES reference.c LIBRARIES bench-check)
gda_add_suite(bench-survey SOURCES survey.c LIBRARIES cli-core)
gda_add_suite(bench-gathering SOURCES gathering.c LIBRARIES cli-core)
target_link_options(test-bench-gathering PRIVATE LINKER:--wrap=gda_comm_share)

# gdactl itself, with faults that the environment switches on.
add_executable(gdactl-faulty faults.c ${PROJECT_SOURCE_DIR}/cli/main.c)
target_link_libraries(gdactl-faulty PRIVATE cli-core)
foreach(function gda_reduce_scatter bench_run_kernel pattern_check layer_check bench_report_row
    bench_measure_copy gda_comm_sync gda_agent_prepare)
  target_link_options(gdactl-faulty PRIVATE LINKER:--wrap=${function})
endforeach()

set(PYTHON /usr/bin/python3 -B)
set(HERE ${CMAKE_CURRENT_SOURCE_DIR})
gda_add_test(bench-output ${PYTHON} ${HERE}/test_output.py $<TARGET_FILE:gdactl>)
set_property(TEST bench-output APPEND PROPERTY ENVIRONMENT_MODIFICATION
  PYTHONPATH=path_list_append:${PROJECT_SOURCE_DIR}/tests/topology) # for its made-up machines
gda_add_test(bench-failures ${PYTHON} ${HERE}/test_failures.py $<TARGET_FILE:gdactl-faulty>)
gda_add_test(bench-flags ${PYTHON} ${HERE}/test_flags.py $<TARGET_FILE:gdactl-faulty>)
gda_add_test(bench-gpu-threads ${PYTHON} ${HERE}/test_gpu.py $<TARGET_FILE:gdactl>)
gda_add_test(bench-gpu-processes ${PROJECT_SOURCE_DIR}/tests/support/with-mps
  ${PYTHON} ${HERE}/test_gpu.py $<TARGET_FILE:gdactl> processes)
set_tests_properties(bench-gpu-threads bench-gpu-processes PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
