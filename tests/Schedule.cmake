# Which tests are long, and which are gpu-quick. A pattern is a regular expression for a whole name.

# Labelled `long`, which `contrib/dev test` leaves to CI so as to take under 3 minutes on 2 cores.
# So is each GPU test that is not in gpu-quick.
set(LONG
  # They compile, download, package or boot something.
  "compat-.*"
  "docs(-man)?"
  "install-(arm64|clone|package)"
  nccl-torch-import
  python-torch
  softroce
  # They start daemons, or go on for long.
  docs-two-hosts
  "job-(acceptance|chaos|hosts|slurm)"
  "collectives-(large|soak)-host-.*"
  "rdma-(bench|setup)"
  # Other tests run the same cases, and take the same paths.
  "conformance-(direct-32|mapped-and-.*|verbs-bare)-.*-host"
  conformance-launched
  "collectives-.*-host-processes-(direct|verbs)"
  collectives-mixed-host-threads-verbs
  collectives-ordering-host-threads-tcp
)
if(GDA_HAS_CUDA)
  list(APPEND LONG triton-compile)
endif()
if(GDA_HAS_CUDA OR GDA_HAS_HIP)
  list(APPEND LONG "ordering-(cuda|hip)")
endif()

# Labelled `gpu-quick`: 3 minutes on an H100, through every path and kind of call. CUnit cases may
# follow a pattern. They then become a test of their own, NAME-quick, and NAME keeps the rest.
set(ONE_SIDED "puts_gets_and_lists_arrive_with_their_signal the_host_moves_bytes_in_every_way")
set(GPU_QUICK
  conformance-mapped-threads-gpu
  "conformance-(copy|tcp|verbs|direct-1)-threads-gpu ${ONE_SIDED} no_accumulate_is_lost
    packets_carry_any_length a_barrier_shows_what_came_before"
  "conformance-(auto|mapped-and-direct)-processes-gpu ${ONE_SIDED}"
  "rdma-queues-gpu a_signal_follows_its_data many_threads_share_a_queue"

  "collectives-(mixed|numbers)-gpu-threads-mapped"
  "collectives-mixed-gpu-threads-(copy|tcp|verbs|direct) on_any_grid"
  "collectives-mixed-gpu-processes-mapped through_the_whole_staging"
  "collectives-ordering-gpu-threads-mapped buffers_may_be_used_again_as_soon_as_the_call_ends
    ranks_that_disagree_all_get_an_error"
  "collectives-transfers-gpu-threads-(mapped|direct) kernels_and_hosts_meet_with_any_options"
  "collectives-varying-gpu-threads-mapped empty_odd_and_lopsided_parts_arrive"

  nccl-threads-gpu
  "nccl-processes-gpu collectives windows"
)
if(GDA_HAS_CUDA)
  list(APPEND GPU_QUICK collectives-cuda-gpu-threads-mapped)
endif()

# Sets `found` to whether an entry of the list matches the test, and `cases` to that entry's.
function(gda_look_up list test)
  set(found OFF PARENT_SCOPE)
  set(cases "" PARENT_SCOPE)
  foreach(entry IN LISTS ${list})
    string(REGEX MATCHALL "[^ \n]+" words "${entry}")
    list(POP_FRONT words pattern)
    if(test MATCHES "^(${pattern})$")
      set(found ON PARENT_SCOPE)
      set(cases "${words}" PARENT_SCOPE)
      set_property(GLOBAL APPEND PROPERTY GDA_MATCHED "${entry}")
    endif()
  endforeach()
endfunction()

# add_test, and the rest at the end of the folder, when the test's other properties have been set.
function(gda_add_scheduled_test test)
  gda_look_up(GPU_QUICK ${test})
  if(cases)
    add_test(NAME ${test}-quick COMMAND ${ARGN} ${cases})
    list(PREPEND cases --except)
  endif()
  add_test(NAME ${test} COMMAND ${ARGN} ${cases})
  cmake_language(EVAL CODE "cmake_language(DEFER CALL gda_label_test ${test})")
endfunction()

function(gda_label_test test)
  gda_look_up(GPU_QUICK ${test})
  if(cases)
    foreach(property ENVIRONMENT ENVIRONMENT_MODIFICATION LABELS RESOURCE_LOCK SKIP_RETURN_CODE
        TIMEOUT)
      get_property(value TEST ${test} PROPERTY ${property})
      set_property(TEST ${test}-quick PROPERTY ${property} ${value})
    endforeach()
    set_property(TEST ${test}-quick APPEND PROPERTY LABELS gpu-quick)
  elseif(found)
    set_property(TEST ${test} APPEND PROPERTY LABELS gpu-quick)
    return()
  endif()

  gda_look_up(LONG ${test})
  get_property(labels TEST ${test} PROPERTY LABELS)
  if(found OR "gpu" IN_LIST labels)
    set_property(TEST ${test} APPEND PROPERTY LABELS long)
  endif()
endfunction()

# Adds the test `schedule`, which fails if these lists name a test or a case that does not exist.
function(gda_check_schedule)
  get_property(matched GLOBAL PROPERTY GDA_MATCHED)
  set(unmatched ${LONG} ${GPU_QUICK})
  list(REMOVE_ITEM unmatched ${matched})
  string(REGEX REPLACE "[ \n][^;]*" "" unmatched "${unmatched}")
  string(REGEX MATCHALL " [a-z0-9_]+" cases "${GPU_QUICK}")
  list(JOIN unmatched " " unmatched)
  list(TRANSFORM cases STRIP)
  add_test(NAME schedule COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/schedule.sh "${unmatched}" ${cases})
endfunction()
