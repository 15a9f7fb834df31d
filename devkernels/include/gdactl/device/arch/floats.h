/* Floating-point instructions that only some targets have. Each call returns false where the
 * target has none, and its caller then computes the same bits in plain C. Private. */
#pragma once

#include <gdactl/device/arch/arch.h>

#ifdef __CUDA_ARCH__

/* From fp16 or fp8. */
GDA_DEVICE bool gda_arch_decode(gda_type type, uint32_t code, float *value)
{
    uint16_t half = (uint16_t)(type == GDA_FLOAT8_E5M2 ? code << 8 : code);

    if (type == GDA_FLOAT8_E4M3 && __CUDA_ARCH__ < 890)
        return false;
#if __CUDA_ARCH__ >= 890
    if (type == GDA_FLOAT8_E4M3) {
        uint32_t halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(half));
        half = (uint16_t)halves;
    }
#endif
    asm("cvt.f32.f16 %0, %1;" : "=f"(*value) : "h"(half));
    return true;
}

/* To any narrower float. */
GDA_DEVICE bool gda_arch_encode(gda_type type, float value, uint16_t *code)
{
#if __CUDA_ARCH__ >= 800
    if (type == GDA_FLOAT16)
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(*code) : "f"(value));
    if (type == GDA_BFLOAT16)
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(*code) : "f"(value));
#endif
#if __CUDA_ARCH__ >= 890
    if (type == GDA_FLOAT8_E4M3)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(*code) : "f"(value));
    if (type == GDA_FLOAT8_E5M2)
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(*code) : "f"(value));
#endif
    return __CUDA_ARCH__ >= (type == GDA_FLOAT16 || type == GDA_BFLOAT16 ? 800 : 890);
}

GDA_DEVICE bool gda_arch_min_max(unsigned op, float x, float y, float *result)
{
    *result = op == GDA_MIN ? fminf(x, y) : fmaxf(x, y);
    return true;
}

#else

#define gda_arch_decode(type, code, value) false
#define gda_arch_encode(type, value, code) false
#define gda_arch_min_max(op, x, y, result) false

#endif
