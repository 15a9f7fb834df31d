# A translation unit of their own, which compiles beside the collectives' and links with them.
add_kernels(experts-kernels)
# The library does not link libm, which a square root would otherwise call.
target_compile_options(experts-kernels-cpu PRIVATE -fno-math-errno $<$<CONFIG:Debug>:-O1>)
foreach(target cpu cuda hip)
  if(TARGET kernels-${target})
    target_link_libraries(kernels-${target} PUBLIC experts-kernels-${target})
  endif()
endforeach()
# They call the CPU arch's functions, which are in that library.
target_link_libraries(experts-kernels-cpu PUBLIC kernels-cpu)
