gda_add_suite(job-units SOURCES units.c LIBRARIES cli-core)

add_executable(test-job-service service.c)
target_link_libraries(test-job-service PRIVATE test-ranks ctrl-job)
gda_add_test(job-service test-job-service host threads)

add_executable(job-scale scale.c)
target_link_libraries(job-scale PRIVATE test-suite ctrl-job)
gda_add_test(job-scale job-scale 512)
