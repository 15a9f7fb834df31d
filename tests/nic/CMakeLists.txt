# Not in lib/, where the product's run path would find it.
set(GDA_NIC_MODEL_DIR ${PROJECT_BINARY_DIR}/nic CACHE INTERNAL "")

# gda_add_nic_test(NAME [SETTINGS NICS=2 ...] COMMAND ...) registers a test that runs on the model.
function(gda_add_nic_test name)
  cmake_parse_arguments(ARG "" "" "SETTINGS;COMMAND" ${ARGN})
  list(TRANSFORM ARG_SETTINGS PREPEND NIC_MODEL_)
  gda_add_test(${name} ${ARG_COMMAND})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${ARG_SETTINGS}"
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${GDA_NIC_MODEL_DIR})
endfunction()
