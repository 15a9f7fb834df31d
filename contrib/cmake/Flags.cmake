# Compiler settings and output folders that every target shares.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
# So that a release is the code that is debugged and measured. The loops that gain ask for -O3.
string(REPLACE -O3 -O2 CMAKE_C_FLAGS_RELEASE "${CMAKE_C_FLAGS_RELEASE}")

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# The build tree is laid out like an installation, and can be moved like one.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

include(GNUInstallDirs)
file(RELATIVE_PATH GDA_BIN_TO_LIB ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set(CMAKE_INSTALL_RPATH $ORIGIN)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON) # ROCm is seldom on the loader's path

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions(_GNU_SOURCE GDA_VERSION="${PROJECT_VERSION}")

set(GDA_C_FLAGS -Wall -Wextra -Wpedantic -Wshadow -Wformat=2 -Wstrict-prototypes
    -Wmissing-prototypes -Wvla)
if(GDA_WERROR)
  list(APPEND GDA_C_FLAGS -Werror)
endif()
if(GDA_SANITIZE)
  list(APPEND GDA_C_FLAGS -fsanitize=${GDA_SANITIZE} -fno-sanitize-recover=all
       -fno-omit-frame-pointer -UNDEBUG)
  add_link_options(-fsanitize=${GDA_SANITIZE})
  if(GDA_SANITIZE STREQUAL thread AND CMAKE_C_COMPILER_ID STREQUAL GNU)
    # TSan ignores lone fences. Signals and barriers order by their own loads and stores.
    list(APPEND GDA_C_FLAGS -Wno-tsan)
  endif()
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${GDA_C_FLAGS}>")

# Gives a public library its version and its list of exported symbols.
function(gda_shared_library target map)
  set(map ${CMAKE_CURRENT_SOURCE_DIR}/${map})
  set_target_properties(${target} PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${map})
  target_link_options(${target} PRIVATE LINKER:--version-script=${map} LINKER:-Bsymbolic-functions)
endfunction()
