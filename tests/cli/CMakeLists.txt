gda_add_test(cli-frame ${CMAKE_CURRENT_SOURCE_DIR}/frame.sh $<TARGET_FILE:gdactl>)
gda_add_test(cli-shell /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_shell.py $<TARGET_FILE:gdactl>)
gda_add_test(cli-selftest /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_selftest.py $<TARGET_FILE:gdactl>)
gda_add_test(cli-plan /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_plan.py $<TARGET_FILE:gdactl>)
