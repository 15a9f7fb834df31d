# A process holds one library of each name. If libgdactl-ctrl loaded the system's OpenSSL, a Python
# that brings a newer one could no longer import ssl. So it carries hidden copies where it can.

option(GDA_ARCHIVES "Link OpenSSL, expat and libyaml into libgdactl-ctrl" ON)
include(CheckCSourceCompiles)

# Appends to `result` a package's static libraries, if they can be part of a shared one.
function(gda_find_archives result package)
  set(archives "")
  pkg_check_modules(FOUND_${package} QUIET ${package})
  foreach(name ${ARGN})
    find_library(GDA_ARCHIVE_${name} lib${name}.a HINTS ${FOUND_${package}_LIBDIR})
    list(APPEND archives ${GDA_ARCHIVE_${name}})
  endforeach()
  set(needs ${FOUND_${package}_STATIC_LIBRARIES})
  list(REMOVE_ITEM needs ${ARGN})
  set(CMAKE_REQUIRED_QUIET ON)
  set(CMAKE_REQUIRED_LINK_OPTIONS -shared -Wl,-z,defs -Wl,--exclude-libs,ALL)
  set(CMAKE_REQUIRED_LIBRARIES -Wl,--whole-archive ${archives} -Wl,--no-whole-archive ${needs})
  if(NOT archives MATCHES NOTFOUND)
    check_c_source_compiles("int main(void) { return 0; }" GDA_CAN_CARRY_${package})
  endif()
  if(GDA_CAN_CARRY_${package})
    set(${result} ${${result}} ${archives} ${needs} PARENT_SCOPE)
  else()
    message(NOTICE "libgdactl-ctrl will load the system's ${package}, which has no usable archive")
  endif()
endfunction()

if(GDA_ARCHIVES)
  gda_find_archives(GDA_CARRIED libssl ssl crypto)
  gda_find_archives(GDA_CARRIED expat expat)
  gda_find_archives(GDA_CARRIED yaml-0.1 yaml)
endif()
