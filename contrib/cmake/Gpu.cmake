# Finds CUDA and ROCm. AUTO uses what is there, ON insists, and OFF does not look.

set(GDA_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
set(GDA_HIP AUTO CACHE STRING "Build the HIP back end: AUTO, ON or OFF")
set(CMAKE_CUDA_ARCHITECTURES "80-real;90-real;100;120-real" CACHE STRING "NVIDIA architectures")
set(GDA_HIP_ARCHITECTURES "" CACHE STRING "AMD architectures; default: MI200 on, as far as ROCm goes")

function(gda_lacking option what)
  if(NOT ${option} STREQUAL AUTO)
    message(FATAL_ERROR "${option} is ${${option}}, but ${what} was not found")
  endif()
  message(STATUS "Leaving out a GPU back end: ${what} was not found")
endfunction()

# Only the library's kernels are then optimised, and they keep what tests/ordering reads, so that it
# need not compile them again. The others compile in a twentieth of the time, and are not for running.
option(GDA_GPU_CHECKS_ONLY "Compile GPU code to be checked, for sm_90 and gfx90a alone" OFF)

if(GDA_CUDA)
  find_package(CUDAToolkit 12.8 QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    if(NOT CMAKE_CUDA_COMPILER)
      set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
    endif()
    enable_language(CUDA)
    set(GDA_HAS_CUDA ON)
    set(CMAKE_CUDA_STANDARD 17)
    set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
    set(CMAKE_CUDA_RUNTIME_LIBRARY None) # targets that need it ask for it
    set(GDA_CUDA_FLAGS -Xcompiler=-Wall,-Wextra -Xfatbin=-compress-all --threads=0)
    if(GDA_WERROR)
      list(APPEND GDA_CUDA_FLAGS -Werror=all-warnings)
    endif()
    if(GDA_GPU_CHECKS_ONLY)
      set(library $<STREQUAL:$<TARGET_PROPERTY:NAME>,kernels-cuda>)
      list(APPEND GDA_CUDA_FLAGS $<${library}:-lineinfo> $<${library}:--save-temps>
        $<${library}:--keep-dir=${PROJECT_BINARY_DIR}/devkernels>)
      if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13)
        list(APPEND GDA_CUDA_FLAGS $<$<NOT:${library}>:--Ofast-compile=max>)
      endif()
    endif()
    add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${GDA_CUDA_FLAGS}>")
  else()
    gda_lacking(GDA_CUDA "CUDA 12.8 or later")
  endif()
endif()

if(GDA_HIP)
  set(GDA_ROCM_HINTS ENV ROCM_PATH /opt/rocm)
  find_program(GDA_HIPCC hipcc HINTS ${GDA_ROCM_HINTS} PATH_SUFFIXES bin)
  find_library(GDA_HIP_LIBRARY amdhip64 HINTS ${GDA_ROCM_HINTS} PATH_SUFFIXES lib)
  find_path(GDA_HIP_INCLUDE hip/hip_runtime_api.h HINTS ${GDA_ROCM_HINTS} PATH_SUFFIXES include)
  if(GDA_HIPCC AND GDA_HIP_LIBRARY AND GDA_HIP_INCLUDE)
    set(GDA_HAS_HIP ON)
    if(NOT GDA_HIP_ARCHITECTURES)
      file(STRINGS ${GDA_HIP_INCLUDE}/hip/hip_version.h major REGEX "define HIP_VERSION_MAJOR ")
      string(REGEX MATCH "[0-9]+" major "${major}")
      set(GDA_HIP_ARCHITECTURES gfx90a)
      if(major GREATER_EQUAL 6)
        list(APPEND GDA_HIP_ARCHITECTURES gfx942)
      endif()
      if(major GREATER_EQUAL 7)
        list(APPEND GDA_HIP_ARCHITECTURES gfx950)
      endif()
    endif()
    add_library(hip-runtime INTERFACE IMPORTED GLOBAL)
    target_include_directories(hip-runtime INTERFACE ${GDA_HIP_INCLUDE})
    target_compile_definitions(hip-runtime INTERFACE __HIP_PLATFORM_AMD__)
    target_link_libraries(hip-runtime INTERFACE ${GDA_HIP_LIBRARY})
  else()
    gda_lacking(GDA_HIP "ROCm")
  endif()
endif()

# Compiles a source with hipcc and names the object in `result`. CMake's own HIP support does not
# work with Debian's packages.
function(gda_hip_object result source)
  get_filename_component(name ${source} NAME_WE)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.hip.o)
  list(TRANSFORM GDA_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE targets)
  set(level -O3)
  if(GDA_GPU_CHECKS_ONLY AND CMAKE_CURRENT_SOURCE_DIR STREQUAL "${PROJECT_SOURCE_DIR}/devkernels")
    list(APPEND level -gline-tables-only)
  elseif(GDA_GPU_CHECKS_ONLY)
    # Inlining takes nearly all of the time. ROCm's own libraries do not compile with -O0.
    set(level -O1 -fno-inline -Dalways_inline=unused --hipcc-func-supp -Wno-pass-failed)
  endif()
  add_custom_command(OUTPUT ${object}
    COMMAND ${GDA_HIPCC} -x hip ${targets} -std=c++17 ${level} -fPIC -fvisibility=hidden -fno-exceptions
            -Wall -Wextra $<$<BOOL:${GDA_WERROR}>:-Werror> ${ARGN}
            -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/devkernels/include
            -MD -MF ${object}.d -c ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${object}
    DEPENDS ${source} DEPFILE ${object}.d COMMAND_EXPAND_LISTS VERBATIM)
  set(${result} ${object} PARENT_SCOPE)
endfunction()
