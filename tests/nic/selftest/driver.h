/* A libcuda.so.1 with one GPU, whose memory the CPU cannot touch and whose copies finish late. */
#pragma once

enum {
    DRIVER_BYTES = 4 << 20
};

/* The device address of the memory. `contents` is set to a view for the CPU. */
char *driver_memory(char **contents);
