# Triton's own ptxas compiles these with each kernel, for whichever GPU is there.
set(folder ${PROJECT_BINARY_DIR}/share/gdactl/triton)
file(MAKE_DIRECTORY ${folder})

function(add_triton_ptx name)
  add_custom_command(OUTPUT ${folder}/${name}.ptx
    COMMAND ${CMAKE_CUDA_COMPILER} -std=c++17 -arch=compute_80 -rdc=true -ptx ${ARGN}
            $<$<BOOL:${GDA_WERROR}>:-Werror=all-warnings> -I${PROJECT_SOURCE_DIR}/devkernels/include
            -MD -MF ${name}.d ${CMAKE_CURRENT_SOURCE_DIR}/triton.cu -o ${folder}/${name}.ptx
    DEPENDS triton.cu DEPFILE ${CMAKE_CURRENT_BINARY_DIR}/${name}.d COMMAND_EXPAND_LISTS VERBATIM)
endfunction()

add_triton_ptx(all)
add_triton_ptx(mapped -DGDA_DEVICE_PATHS=GDA_PATH_MAPPED)
add_custom_target(triton-ptx ALL DEPENDS ${folder}/all.ptx ${folder}/mapped.ptx)
install(DIRECTORY ${folder} DESTINATION ${CMAKE_INSTALL_DATADIR}/gdactl)
