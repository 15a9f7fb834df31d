# A project of its own, which sees only what gdactl installs.
cmake_minimum_required(VERSION 3.22)
project(app LANGUAGES C)

find_package(gdactl 0.1 REQUIRED)
add_executable(job job.c)
target_link_libraries(job PRIVATE gdactl::ctrl)
