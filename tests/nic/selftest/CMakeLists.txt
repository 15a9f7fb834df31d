add_library(nic-rig STATIC rig.c)
target_link_libraries(nic-rig PUBLIC test-suite nic-model ${CMAKE_DL_LIBS})

add_library(nic-driver SHARED driver.c)
set_target_properties(nic-driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

foreach(part setup posted order raw gpu)
  add_executable(test-nic-${part} ${part}.c)
  target_link_libraries(test-nic-${part} PRIVATE nic-rig)
  gda_add_nic_test(nic-${part} COMMAND test-nic-${part})
endforeach()
target_link_libraries(test-nic-gpu PRIVATE nic-driver)
# Ahead of a real driver on the caller's path.
set_property(TEST nic-gpu APPEND PROPERTY
  ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR})

if(GDA_SANITIZE STREQUAL thread)
  foreach(how strict relaxed other-queue)
    gda_add_nic_test(nic-signal-${how} COMMAND test-nic-order --signal ${how})
  endforeach()
  set_tests_properties(nic-signal-relaxed nic-signal-other-queue PROPERTIES
    PASS_REGULAR_EXPRESSION "data race.*read_after_signal.*NIC queue")

  add_executable(test-nic-reply reply.c)
  target_link_libraries(test-nic-reply PRIVATE nic-rig Threads::Threads)
  foreach(how strict message relaxed)
    gda_add_nic_test(nic-reply-${how} COMMAND test-nic-reply ${how})
  endforeach()
  set_tests_properties(nic-reply-relaxed PROPERTIES
    PASS_REGULAR_EXPRESSION "data race.*reuse_after_reply.*encode_data")
endif()
