# The manual's programs are built without a sanitizer, so they cannot load libraries that have one.
if(NOT GDA_SANITIZE)
  gda_add_test(docs /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_docs.py
    $<TARGET_FILE:gdactl> ${PROJECT_BINARY_DIR})
  set_tests_properties(docs PROPERTIES RESOURCE_LOCK install)
  gda_add_test(docs-man /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_man.py
    $<TARGET_FILE:gdactl>)
endif()
