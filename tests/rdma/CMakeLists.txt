add_library(test-rdma-rig STATIC rig.c kernels.c)
target_link_libraries(test-rdma-rig PUBLIC test-ranks nic-model)
if(GDA_HAS_CUDA)
  target_sources(test-rdma-rig PRIVATE kernels.cu)
  target_link_libraries(test-rdma-rig PUBLIC CUDA::cudart_static)
  target_compile_definitions(test-rdma-rig PRIVATE GDA_TEST_GPU)
endif()

foreach(name devx errors keys queues rate setup)
  add_executable(test-rdma-${name} ${name}.c)
  target_link_libraries(test-rdma-${name} PRIVATE test-rdma-rig)
  if(NOT name STREQUAL rate)
    gda_add_test(rdma-${name} test-rdma-${name} host threads)
  endif()
endforeach()
gda_add_test(rdma-queues-gpu test-rdma-queues gpu threads)
gda_add_test(rdma-devx-gpu test-rdma-devx gpu threads)
set_tests_properties(rdma-queues-gpu rdma-devx-gpu PROPERTIES LABELS gpu RESOURCE_LOCK gpu)

if(TARGET model-cuda AND NOT GDA_SANITIZE STREQUAL thread)
  add_executable(test-rdma-dmabuf dmabuf.c)
  target_link_libraries(test-rdma-dmabuf PRIVATE test-rdma-rig)
  target_link_options(test-rdma-dmabuf BEFORE PRIVATE LINKER:-rpath,$<TARGET_FILE_DIR:model-cuda>)
  add_dependencies(test-rdma-dmabuf model-cuda)
  gda_add_test(rdma-dmabuf test-rdma-dmabuf gpu threads)
endif()

gda_add_suite(rdma-requests SOURCES requests.c LIBRARIES gdactl-dataplane)
gda_add_suite(rdma-pages SOURCES pages.c ${PROJECT_SOURCE_DIR}/dataplane/net/rdma/pinned.c
  LIBRARIES gdactl-dataplane)

# The Soft-RoCE machine runs this one too.
add_executable(test-rdma-killed killed.c)
target_link_libraries(test-rdma-killed PRIVATE test-suite gdactl-dataplane)
gda_add_nic_test(rdma-killed COMMAND test-rdma-killed mlx5_0,mlx5_1)

gda_add_nic_test(rdma-bench COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/bench.sh $<TARGET_FILE:gdactl>)

# add_conformance() on the model. Each MODEL_... becomes one of its settings.
function(add_nic_conformance name ranks)
  list(TRANSFORM ARGN REPLACE ^MODEL_ NIC_MODEL_)
  add_conformance(${name} ${ranks} ${ARGN})
  gda_use_nic_model(conformance-${name}-${ranks}-host conformance-${name}-${ranks}-gpu)
endfunction()

set(TWO_NICS GDA_NICS=mlx5_0,mlx5_1)
add_nic_conformance(direct-1 threads GDA_PATH=direct GDA_CHANNELS=1)
add_nic_conformance(direct-32 threads GDA_PATH=direct GDA_CHANNELS=32 ${TWO_NICS})
set_property(TEST conformance-direct-32-threads-host APPEND PROPERTY ENVIRONMENT GDA_QUEUES=gpu)
add_nic_conformance(verbs threads GDA_PATH=verbs ${TWO_NICS} MODEL_GIDS=holes MODEL_GPU=peermem)
# TSan checks none of the model's traffic between processes.
if(NOT GDA_SANITIZE STREQUAL thread)
  add_nic_conformance(mapped-and-direct processes GDA_PATH=auto GDA_TEAM_SIZE=2 GDA_CHANNELS=32
    GDA_NICS=mlx5_0 GDA_DOORBELL=engine)
  add_nic_conformance(verbs-bare processes GDA_PATH=mapped,verbs GDA_TEAM_SIZE=2 MODEL_ATOMICS=0
    MODEL_RELAXED=refused MODEL_GPU=none MODEL_MAX_MESSAGE=65536)
endif()

# Builds the kernels against a device header with one thing taken out, and expects TEST to notice.
function(add_mutant name header from to test symptom)
  set(source ${PROJECT_SOURCE_DIR}/devkernels/include/gdactl/device/rma/${header})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} text)
  string(REGEX REPLACE "${from}" "${to}" text "${text}")
  file(CONFIGURE OUTPUT ${name}/gdactl/device/rma/${header} CONTENT "${text}" @ONLY)
  add_executable(test-rdma-${name} queues.c kernels.c)
  target_include_directories(test-rdma-${name} BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name})
  target_link_libraries(test-rdma-${name} PRIVATE test-rdma-rig)
  target_compile_options(test-rdma-${name} PRIVATE -O0) # a tenth of the time to compile
  set_target_properties(test-rdma-${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  gda_add_test(rdma-${name} ${CMAKE_CURRENT_SOURCE_DIR}/caught.sh ${symptom}
    $<TARGET_FILE:test-rdma-${name}> host threads ${test})
endfunction()

if(NOT GDA_SANITIZE)
  add_mutant(relaxed-signal direct.h "signals.strict, trigger" "signals.relaxed, trigger"
    a_signal_follows_its_data "failed_line == 0")
  add_mutant(unfenced-put direct.h "after_fence \\? GDA" "(after_fence && 0) ? GDA"
    no_put_overtakes_a_fence "failed_line == 0")
  add_mutant(unfenced-add rdma_order.h "follows_accumulate \\|\\|" "(follows_accumulate && 0) ||"
    a_signal_follows_an_accumulate "failed_line == 0")
  add_mutant(unfenced-barrier rdma_order.h "\\|\\| barrier_follows_signal" "|| (barrier_follows_signal && 0)"
    a_barrier_follows_a_signal "failed_line == 0")
  add_mutant(no-room mlx5_sq.h "post->end - gda_sq_of.post.->depth" "GDA_SQ_START"
    many_threads_share_a_queue "violation")
endif()
