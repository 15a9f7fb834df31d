/* A HIP runtime that has a GPU, and takes every pointer for that GPU's. */

#pragma GCC visibility push(default)
int hipInit(unsigned flags);
int hipGetDeviceCount(int *count);
int hipPointerGetAttribute(void *value, int attribute, const void *pointer);
int hipDeviceComputeCapability(int *major, int *minor, int device);

/* A device's number is its minor version, so 4 is an MI300. */
int hipDeviceComputeCapability(int *major, int *minor, int device)
{
    *major = 9;
    *minor = device;
    return 0;
}

int hipInit(unsigned flags)
{
    return (int)flags;
}

int hipGetDeviceCount(int *count)
{
    *count = 1;
    return 0;
}

int hipPointerGetAttribute(void *value, int attribute, const void *pointer)
{
    const int memory_type = 2, on_device = 2;

    if (!pointer || attribute != memory_type)
        return 1;
    *(int *)value = on_device;
    return 0;
}
