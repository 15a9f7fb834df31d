add_subdirectory(files)
add_subdirectory(topology)
add_subdirectory(job)
