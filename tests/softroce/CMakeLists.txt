gda_add_test(softroce-each ${CMAKE_CURRENT_SOURCE_DIR}/test-each.sh)

if(NOT GDA_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  gda_add_test(softroce ${CMAKE_CURRENT_SOURCE_DIR}/vm --each ${CMAKE_CURRENT_SOURCE_DIR}/commands)
  set_tests_properties(softroce PROPERTIES
    WORKING_DIRECTORY ${PROJECT_BINARY_DIR} PROCESSORS 2 TIMEOUT 700)
endif()
