set(DATAPLANE ${PROJECT_SOURCE_DIR}/dataplane)

add_executable(test-ring ring.c pusher.c)
target_link_libraries(test-ring PRIVATE test-ranks)
gda_add_test(ring-host test-ring host threads)
if(GDA_HAS_CUDA)
  target_sources(test-ring PRIVATE pusher.cu)
  target_link_libraries(test-ring PRIVATE CUDA::cudart_static)
  target_compile_definitions(test-ring PRIVATE GDA_TEST_GPU)
  gda_add_test(ring-gpu test-ring gpu threads)
  set_tests_properties(ring-gpu PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
endif()

add_executable(measure-idle idle.c)
target_link_libraries(measure-idle PRIVATE test-ranks)

add_library(test-framing-end OBJECT end.c fuzz_frames.c ${DATAPLANE}/memory/message_queue.c
  ${DATAPLANE}/net/bounce.c ${DATAPLANE}/net/copy_stream.c ${DATAPLANE}/net/deliver.c
  ${DATAPLANE}/net/framing_recv.c ${DATAPLANE}/net/framing_send.c)
target_link_libraries(test-framing-end PUBLIC gdactl-dataplane)
gda_add_suite(framing SOURCES framing.c LIBRARIES test-framing-end)
if(GDA_SANITIZE MATCHES "fuzzer")
  add_executable(fuzz-frames)
  target_link_libraries(fuzz-frames PRIVATE test-framing-end)
  target_link_options(fuzz-frames PRIVATE -fsanitize=fuzzer)
endif()

add_library(test-spy STATIC spy.c traffic.c ${DATAPLANE}/net/connect/addresses.c)
target_link_libraries(test-spy PUBLIC test-ranks)

function(add_spy_suite name ranks)
  string(REPLACE - _ source ${name}.c)
  add_executable(test-${name} ${source})
  target_link_libraries(test-${name} PRIVATE test-spy)
  gda_add_test(${name} test-${name} host ${ranks})
endfunction()

add_spy_suite(tcp threads)
add_spy_suite(connect threads)
target_link_libraries(test-connect PRIVATE nic-model)
gda_add_test(connect-gpu test-connect gpu threads a_collective_connects_its_ranks_even_under_capture)
set_tests_properties(connect-gpu PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
# The Soft-RoCE machine runs this one too.
add_executable(test-failover failover.c)
target_link_libraries(test-failover PRIVATE test-spy ${CMAKE_DL_LIBS})
gda_add_nic_test(rdma-failover COMMAND test-failover host threads)
add_spy_suite(split threads)
add_spy_suite(host-ops threads)
add_spy_suite(two-hosts processes)
# A sanitizer has a malloc of its own.
if(NOT GDA_SANITIZE)
  add_spy_suite(allocations processes)
endif()
