add_library(dataplane-headers INTERFACE)
target_include_directories(dataplane-headers INTERFACE include)
target_link_libraries(dataplane-headers INTERFACE device-headers)

add_subdirectory(base)

add_library(gdactl-dataplane SHARED
  api.c api_collectives.c api_memory.c api_observe.c comm.c experts.c grid.c norm.c private.c split.c
  base/status.c # one copy, since it holds each thread's last error
  backends/device.c backends/host.c backends/load.c
  bootstrap/agree.c bootstrap/log.c bootstrap/options.c bootstrap/peer_info.c
  bootstrap/peers.c bootstrap/teams.c
  memory/control.c memory/fault.c memory/fd_passing.c memory/ipc.c memory/message_queue.c
  memory/gone.c memory/region.c
  memory/allocations.c memory/buffers.c memory/exporter.c memory/importer.c memory/ranges.c
  memory/peer_access.c memory/suspend.c
  net/bounce.c net/copy.c net/copy_stream.c net/deliver.c net/framing_recv.c net/framing_send.c
  net/net.c net/tcp/failover.c net/tcp/sender.c net/tcp/tcp.c net/tcp/zero_copy.c
  net/connect/failover.c net/connect/relay.c
  net/connect/addresses.c net/connect/connector.c net/connect/handshake.c net/connect/listener.c
  net/connect/contacts.c net/connect/records.c
  engine/dispatch.c engine/exports.c engine/open.c engine/progress.c engine/thread.c
  rma/handle.c rma/host_calls.c rma/host_ops.c rma/messages.c rma/quiet.c rma/window.c)
target_link_libraries(gdactl-dataplane
  PUBLIC dataplane-headers
  PRIVATE dataplane-base dataplane-policy kernels-cpu Threads::Threads ${CMAKE_DL_LIBS})
gda_shared_library(gdactl-dataplane exports.map)
add_subdirectory(agent)
add_subdirectory(collectives)
add_subdirectory(net/rdma)

# The back ends are found beside the library at run time, and nothing links to them.
function(add_gpu_backend name)
  add_library(gdactl-${name} MODULE
    backends/gpu/backend.c backends/gpu/memory.c backends/gpu/queue.c backends/gpu/${name}.c
    ${ARGN})
  target_compile_definitions(gdactl-${name} PRIVATE GDA_GPU_BACKEND)
  target_link_libraries(gdactl-${name} PRIVATE gdactl-dataplane kernels-${name} Threads::Threads)
  target_link_options(gdactl-${name} PRIVATE LINKER:--exclude-libs,ALL)
endfunction()

if(TARGET kernels-cuda)
  add_gpu_backend(cuda backends/gpu/allocator.c backends/gpu/nvml.c backends/gpu/vmm.c)
  target_link_libraries(gdactl-cuda PRIVATE ${CMAKE_DL_LIBS})
endif()
if(TARGET kernels-hip)
  add_gpu_backend(hip)
  target_compile_definitions(gdactl-hip PRIVATE GDA_HIP)
endif()
