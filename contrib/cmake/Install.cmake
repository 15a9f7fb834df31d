# What `cmake --install` and CPack lay out. No installed file names the prefix, so it can move.

set(GDA_TEMPLATES ${PROJECT_SOURCE_DIR}/contrib/packaging)
set(GDA_GENERATED ${PROJECT_BINARY_DIR}/share)
set(GDA_LIBRARIES dataplane)
if(GDA_TOOLS)
  list(APPEND GDA_LIBRARIES ctrl)
endif()

set(PKG_CONFIG_DIR ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
set(PACKAGE_DIR ${CMAKE_INSTALL_LIBDIR}/cmake/gdactl)
file(RELATIVE_PATH GDA_LIB_TO_INCLUDE ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

install(DIRECTORY devkernels/include/ TYPE INCLUDE)
foreach(name ${GDA_LIBRARIES})
  install(TARGETS gdactl-${name})
  install(DIRECTORY ${name}/include/ TYPE INCLUDE)
  configure_file(${GDA_TEMPLATES}/gdactl-${name}.pc.in ${GDA_GENERATED}/gdactl-${name}.pc @ONLY)
  install(FILES ${GDA_GENERATED}/gdactl-${name}.pc DESTINATION ${PKG_CONFIG_DIR})
endforeach()
foreach(backend gdactl-cuda gdactl-hip)
  if(TARGET ${backend})
    install(TARGETS ${backend} DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endforeach()

include(CMakePackageConfigHelpers)
configure_file(${GDA_TEMPLATES}/gdactlConfig.cmake.in ${GDA_GENERATED}/gdactlConfig.cmake @ONLY)
write_basic_package_version_file(${GDA_GENERATED}/gdactlConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES ${GDA_GENERATED}/gdactlConfig.cmake ${GDA_GENERATED}/gdactlConfigVersion.cmake
  DESTINATION ${PACKAGE_DIR})

install(FILES README.md LICENSE TYPE DOC)
install(DIRECTORY docs TYPE DOC)
install(CODE "set(GDA_VERSION ${PROJECT_VERSION})
  set(SOURCE \"${PROJECT_SOURCE_DIR}\")
  set(PAGES \"${GDA_GENERATED}/man3\")
  include(\"${CMAKE_CURRENT_LIST_DIR}/HeaderPages.cmake\")")
install(DIRECTORY ${GDA_GENERATED}/man3 TYPE MAN)

if(GDA_TOOLS)
  set_target_properties(gdactl PROPERTIES INSTALL_RPATH $ORIGIN/${GDA_BIN_TO_LIB})
  install(TARGETS gdactl)
  install(DIRECTORY schemas DESTINATION ${CMAKE_INSTALL_DATADIR}/gdactl)
endif()

# The command's own tables give its man page and its completion.
if(GDA_TOOLS AND (NOT CMAKE_CROSSCOMPILING OR CMAKE_CROSSCOMPILING_EMULATOR))
  add_executable(man-page cli/man_page.c)
  target_link_libraries(man-page PRIVATE cli-core)
  add_custom_command(OUTPUT ${GDA_GENERATED}/gdactl.1 ${GDA_GENERATED}/gdactl.bash
    COMMAND man-page > ${GDA_GENERATED}/gdactl.1
    COMMAND gdactl completion bash > ${GDA_GENERATED}/gdactl.bash
    DEPENDS man-page gdactl VERBATIM)
  add_custom_target(command-files ALL DEPENDS ${GDA_GENERATED}/gdactl.1)
  install(FILES ${GDA_GENERATED}/gdactl.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
  install(FILES ${GDA_GENERATED}/gdactl.bash RENAME gdactl
    DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
endif()

set(CPACK_GENERATOR TGZ)
if(EXISTS /etc/debian_version)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_CONTACT "The gdactl authors")
set(CPACK_PACKAGE_DESCRIPTION
  "Libraries that let GPU kernels move and reduce data between GPUs and hosts,
and a command that maps, checks, launches and measures such jobs.")
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_PACKAGE_FILE_NAME gdactl-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ibverbs-providers)
include(CPack)
