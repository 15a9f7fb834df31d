# One line for each release: VERSION=COMMIT.
set(RELEASES
  0.1.0=6bd73e36b1d210bc072916d9e8ba3da1f043802c
)

# Only compiled here, for the warnings and the linter.
add_library(compat-device-calls OBJECT device_calls.c)
target_link_libraries(compat-device-calls PRIVATE gdactl-ctrl)
target_compile_options(compat-device-calls PRIVATE -O0)

# Programs that are built without a sanitizer cannot load libraries that are built with one.
if(GDA_SANITIZE)
  return()
endif()

foreach(release ${RELEASES})
  string(REPLACE = ";" release ${release})
  list(POP_FRONT release version commit)
  foreach(part programs command)
    set(test compat-${version}-${part})
    gda_add_test(${test} /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${part}.py
      $<TARGET_FILE:gdactl> ${PROJECT_BINARY_DIR} ${commit})
    foreach(folder install job topology) # whose Python modules it borrows
      set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT_MODIFICATION
        PYTHONPATH=path_list_append:${PROJECT_SOURCE_DIR}/tests/${folder})
    endforeach()
    # The first of them builds the release.
    set_tests_properties(${test} PROPERTIES RESOURCE_LOCK release-${version} TIMEOUT 900)
  endforeach()
endforeach()
