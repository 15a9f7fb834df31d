add_library(dataplane-headers INTERFACE)
target_include_directories(dataplane-headers INTERFACE include)
target_link_libraries(dataplane-headers INTERFACE device-headers)

add_subdirectory(base)

add_library(gdactl-dataplane SHARED
  agree.c comm.c connect.c error.c fault.c lobby.c split.c teams.c window.c
  backends/host.c backends/load.c
  engine/drive.c engine/land.c engine/mover.c engine/open.c engine/tracks.c
  host/calls.c host/messages.c host/stream.c
  transports/copy.c transports/mapped.c transports/parcel.c transports/region.c
  transports/addresses.c transports/handshake.c transports/tcp.c
  transports/wire_in.c transports/wire_out.c)
target_link_libraries(gdactl-dataplane
  PUBLIC dataplane-headers
  PRIVATE dataplane-base dataplane-policy kernels-cpu Threads::Threads ${CMAKE_DL_LIBS})
gda_shared_library(gdactl-dataplane exports.map)
add_subdirectory(collectives)
add_subdirectory(transports/rdma)

# The back ends are found beside the library at run time, and nothing links to them.
function(add_gpu_backend name)
  add_library(gdactl-${name} MODULE
    backends/gpu/backend.c backends/gpu/memory.c backends/gpu/queue.c backends/gpu/${name}.c)
  target_compile_definitions(gdactl-${name} PRIVATE GDA_GPU_BACKEND)
  target_link_libraries(gdactl-${name} PRIVATE gdactl-dataplane kernels-${name} Threads::Threads)
  target_link_options(gdactl-${name} PRIVATE LINKER:--exclude-libs,ALL)
endfunction()

if(TARGET kernels-cuda)
  add_gpu_backend(cuda)
endif()
if(TARGET kernels-hip)
  add_gpu_backend(hip)
  target_compile_definitions(gdactl-hip PRIVATE GDA_HIP)
endif()
