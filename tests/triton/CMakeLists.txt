# These use the wheel that tests/python installs, and so cannot run under a sanitizer.
if(GDA_SANITIZE OR NOT GDA_HAS_CUDA)
  return()
endif()

set(HERE ${CMAKE_CURRENT_SOURCE_DIR})
set(VENV ${PROJECT_BINARY_DIR}/tests/python/venv)

gda_add_test(triton-compile ${VENV}/bin/python -B ${HERE}/test_compile.py ${VENV}/bin/gdactl
  ${CMAKE_CURRENT_BINARY_DIR})
set_tests_properties(triton-compile PROPERTIES FIXTURES_REQUIRED wheel)

gda_add_test(triton-gpu ${HERE}/gpu.sh ${VENV})
set_tests_properties(triton-gpu PROPERTIES FIXTURES_REQUIRED wheel LABELS gpu RESOURCE_LOCK gpu)
gda_use_nic_model(triton-gpu)
