# Python is built without a sanitizer, so it cannot load libraries that are built with one.
if(GDA_SANITIZE)
  return()
endif()

set(RUN /usr/bin/python3 -B)
set(HERE ${CMAKE_CURRENT_SOURCE_DIR})
set(VENV ${CMAKE_CURRENT_BINARY_DIR}/venv)

gda_add_test(python-wheel ${RUN} ${HERE}/test_wheel.py ${VENV}/bin/gdactl ${PROJECT_BINARY_DIR})
set_tests_properties(python-wheel PROPERTIES FIXTURES_SETUP wheel RESOURCE_LOCK install)

gda_add_test(python-nixl ${VENV}/bin/python -B ${HERE}/test_nixl.py ${VENV}/bin/gdactl)
set_tests_properties(python-nixl PROPERTIES FIXTURES_REQUIRED wheel)

gda_add_test(python-jobs ${RUN} ${HERE}/test_jobs.py ${VENV}/bin/gdactl)
gda_add_test(python-torch ${RUN} ${HERE}/test_torch.py ${VENV}/bin/gdactl
  ${PROJECT_BINARY_DIR}/tests/nccl/torch)
gda_add_test(python-torch-gpu ${RUN} ${HERE}/test_torch.py ${VENV}/bin/gdactl gpu)
set_tests_properties(python-torch-gpu PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
set_tests_properties(python-jobs python-torch python-torch-gpu PROPERTIES FIXTURES_REQUIRED wheel)
set_tests_properties(python-torch PROPERTIES DEPENDS nccl-torch-import) # which downloads PyTorch
