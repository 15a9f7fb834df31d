# add_docs_test(TEST FILE) registers a test that is given the command and the build to install.
function(add_docs_test name file)
  gda_add_test(${name} /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/${file}
    $<TARGET_FILE:gdactl> ${PROJECT_BINARY_DIR})
endfunction()

# The manual's programs are built without a sanitizer, so they cannot load libraries that have one.
if(NOT GDA_SANITIZE)
  add_docs_test(docs test_docs.py)
  add_docs_test(docs-man test_man.py)
  add_docs_test(docs-two-hosts test_two_hosts.py)
  set_tests_properties(docs docs-two-hosts PROPERTIES RESOURCE_LOCK install)
  set_property(TEST docs-two-hosts APPEND PROPERTY ENVIRONMENT_MODIFICATION
    PYTHONPATH=path_list_append:${PROJECT_SOURCE_DIR}/tests/job) # for its namespaces
endif()
