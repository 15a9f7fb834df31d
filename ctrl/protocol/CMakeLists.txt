pkg_check_modules(OPENSSL REQUIRED IMPORTED_TARGET libssl>=1.1.1 libcrypto)

add_library(ctrl-protocol STATIC connection.c credentials.c describe.c handshake.c net.c)
target_include_directories(ctrl-protocol PUBLIC ../include)
target_link_libraries(ctrl-protocol
  PUBLIC ctrl-files dataplane-base gdactl-dataplane Threads::Threads PRIVATE PkgConfig::OPENSSL)
