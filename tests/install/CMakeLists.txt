set(HERE ${CMAKE_CURRENT_SOURCE_DIR})
set(ABI /usr/bin/python3 -B ${HERE}/abi.py ${PROJECT_BINARY_DIR})
add_custom_target(update-abi COMMAND ${ABI} --update DEPENDS gdactl-dataplane gdactl-ctrl)

# Programs that are built without a sanitizer cannot load libraries that are built with one.
if(GDA_SANITIZE)
  return()
endif()

gda_add_test(install-abi ${ABI})
foreach(name headers package clone arm64)
  gda_add_test(install-${name} ${HERE}/${name}.sh ${PROJECT_BINARY_DIR})
endforeach()
set_tests_properties(install-clone install-arm64 PROPERTIES TIMEOUT 900 LABELS rebuilds)
set_tests_properties(install-headers install-package PROPERTIES RESOURCE_LOCK install)
if(GDA_HAS_CUDA)
  gda_add_test(install-cuda ${HERE}/cuda.sh ${PROJECT_BINARY_DIR} ${CMAKE_CUDA_COMPILER})
  set_tests_properties(install-cuda PROPERTIES LABELS gpu RESOURCE_LOCK "gpu;install")
endif()
