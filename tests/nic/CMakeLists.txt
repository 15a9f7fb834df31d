# Not in lib/, where the product's run path would find it.
set(GDA_NIC_MODEL_DIR ${PROJECT_BINARY_DIR}/nic CACHE INTERNAL "")

# A job finds its NICs in sysfs, so the first two get a tree of their own.
foreach(nic mlx5_0 mlx5_1)
  file(WRITE ${GDA_NIC_MODEL_DIR}/sys/class/infiniband/${nic}/ports/1/state "4: ACTIVE\n")
endforeach()
file(WRITE ${GDA_NIC_MODEL_DIR}/sys/class/infiniband/mlx5_1/ports/1/pkeys/1 "0x8012\n")

# Puts tests that have been registered on the model.
function(gda_use_nic_model)
  set_property(TEST ${ARGN} APPEND PROPERTY ENVIRONMENT_MODIFICATION
    LD_LIBRARY_PATH=path_list_prepend:${GDA_NIC_MODEL_DIR} HWLOC_FSROOT=set:${GDA_NIC_MODEL_DIR})
endfunction()

# gda_add_nic_test(NAME [SETTINGS NICS=2 ...] COMMAND ...) registers a test that runs on the model.
function(gda_add_nic_test name)
  cmake_parse_arguments(ARG "" "" "SETTINGS;COMMAND" ${ARGN})
  list(TRANSFORM ARG_SETTINGS PREPEND NIC_MODEL_)
  gda_add_test(${name} ${ARG_COMMAND})
  set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT ${ARG_SETTINGS})
  gda_use_nic_model(${name})
endfunction()

function(add_stand_in target name map)
  add_library(${target} SHARED ${ARGN})
  set(map ${CMAKE_CURRENT_SOURCE_DIR}/${map})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION 1 LINK_DEPENDS ${map}
    C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${GDA_NIC_MODEL_DIR})
  target_link_options(${target} PRIVATE LINKER:--version-script=${map} LINKER:-z,nodelete)
  # dma.c tells ThreadSanitizer what the NIC does.
  target_compile_options(${target} PRIVATE -fno-sanitize=thread -fno-semantic-interposition)
endfunction()

add_stand_in(nic-verbs ibverbs verbs.map connect.c cq.c decode.c device.c dma.c domain.c doorbell.c
  events.c gpu.c post.c qp.c region.c requester.c responder.c settings.c state.c wire.c worker.c)
target_link_libraries(nic-verbs PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
add_stand_in(nic-mlx5 mlx5 mlx5.map devx.c mlx5.c)
target_link_libraries(nic-mlx5 PRIVATE nic-verbs)

# Both are loaded from the start, so that a later dlopen finds them by name.
add_library(nic-model INTERFACE)
target_link_libraries(nic-model INTERFACE
  -Wl,--push-state,--no-as-needed nic-mlx5 nic-verbs -Wl,--pop-state)

add_subdirectory(selftest)
