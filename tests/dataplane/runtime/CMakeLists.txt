# The dataplane loads the back end that lies beside it. So each model has a folder, with a copy of
# the dataplane and a back end that is linked to the model and to the CPU's kernels.
function(add_model name header)
  find_path(MODEL_INCLUDE_${name} ${header}
    HINTS ${CUDAToolkit_INCLUDE_DIRS} ${GDA_HIP_INCLUDE} /usr/local/cuda/include /opt/rocm/include)
  if(NOT MODEL_INCLUDE_${name})
    message(STATUS "Leaving out the tests on a model of ${name}: ${header} was not found")
    return()
  endif()
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(sources backend.c memory.c queue.c ${name}.c)
  if(name STREQUAL cuda)
    list(APPEND sources allocator.c vmm.c)
  endif()
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/dataplane/backends/gpu/)
  add_library(model-${name} MODULE ${sources} devices.c idle.c mappings.c streams.c ${ARGN})
  target_include_directories(model-${name} SYSTEM PRIVATE ${MODEL_INCLUDE_${name}})
  target_compile_definitions(model-${name} PRIVATE GDA_GPU_BACKEND)
  target_link_libraries(model-${name} PRIVATE gdactl-dataplane kernels-cpu)
  set_target_properties(model-${name} PROPERTIES
    OUTPUT_NAME gdactl-${name} LIBRARY_OUTPUT_DIRECTORY ${folder})

  add_executable(test-buffers-${name} ../buffers.c)
  target_link_libraries(test-buffers-${name} PRIVATE test-stage)
  target_link_options(test-buffers-${name} BEFORE PRIVATE LINKER:-rpath,${folder})
  add_dependencies(test-buffers-${name} model-${name})
  add_custom_command(TARGET model-${name} POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:gdactl-dataplane>
            ${folder}/$<TARGET_SONAME_FILE_NAME:gdactl-dataplane>)
  foreach(ranks threads processes)
    gda_add_test(buffers-${name}-model-${ranks} $<TARGET_FILE:test-buffers-${name}> gpu ${ranks})
  endforeach()
endfunction()

add_model(cuda cuda_runtime_api.h driver.c)
