add_library(test-agent-rig STATIC rig.c)
target_link_libraries(test-agent-rig PUBLIC test-suite gdactl-dataplane dataplane-base)

foreach(suite calls failures churn)
  add_executable(test-agent-${suite} ${suite}.c)
  target_link_libraries(test-agent-${suite} PRIVATE test-agent-rig)
  foreach(memory host gpu)
    foreach(path mapped tcp verbs)
      set(test agent-${suite}-${memory}-${path})
      set(command $<TARGET_FILE:test-agent-${suite}> ${memory} ${path})
      if(suite STREQUAL calls AND GDA_SANITIZE STREQUAL thread) # which is slow on much memory
        list(APPEND command a_list_may_mix_registrations_and_kinds_of_memory
          many_requests_are_waited_for_in_any_order_or_watched a_kernel_posts_an_armed_request
          a_kernel_submits_its_list_to_the_nics_itself either_end_can_leave_and_come_back)
      elseif(suite STREQUAL churn AND (GDA_SANITIZE OR memory STREQUAL gpu))
        list(APPEND command 12)
      elseif(suite STREQUAL churn AND path STREQUAL verbs)
        list(APPEND command 30)
      elseif(suite STREQUAL churn)
        list(APPEND command 200)
      endif()
      gda_add_test(${test} ${command})
      if(path STREQUAL verbs)
        gda_use_nic_model(${test})
      endif()
      if(memory STREQUAL gpu)
        set_tests_properties(${test} PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
      endif()
    endforeach()
  endforeach()
endforeach()

gda_add_nic_test(agent-small-mtu SETTINGS ROUTE_MTU=1024
  COMMAND test-agent-calls host verbs either_end_can_leave_and_come_back)

# The model's kernels stop with their process, as a GPU's do not, so it takes no part in the churn.
if(TARGET model-cuda AND NOT GDA_SANITIZE)
  foreach(suite calls failures)
    foreach(path mapped tcp)
      gda_add_test(agent-${suite}-cuda-model-${path} test-agent-${suite} gpu ${path})
      set_property(TEST agent-${suite}-cuda-model-${path} APPEND PROPERTY ENVIRONMENT_MODIFICATION
        LD_LIBRARY_PATH=path_list_prepend:${PROJECT_BINARY_DIR}/tests/dataplane/runtime/cuda)
    endforeach()
  endforeach()
endif()
