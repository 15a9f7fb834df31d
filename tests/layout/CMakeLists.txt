# It runs no compiled code, so a sanitizer has nothing to add.
if(NOT GDA_SANITIZE)
  gda_add_test(layout-rules /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_layout.py
    ${PROJECT_SOURCE_DIR}/.ci/layout.py)
endif()
