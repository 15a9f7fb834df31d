/* Converts between fp32 and the narrower floats, rounding to nearest even, without branches. */
#pragma once

#include <gdactl/device/arch/floats.h>

#define GDA_BIT_CAST(name, To, From)                                                               \
    GDA_DEVICE To name(From from)                                                                  \
    {                                                                                              \
        To to;                                                                                     \
        __builtin_memcpy(&to, &from, sizeof to);                                                   \
        return to;                                                                                 \
    }

GDA_BIT_CAST(gda_bits_of, uint32_t, float)
GDA_BIT_CAST(gda_float_of, float, uint32_t)
GDA_BIT_CAST(gda_bits_of_double, uint64_t, double)
GDA_BIT_CAST(gda_double_of, double, uint64_t)

struct gda_format {
    unsigned width, mantissa, bias;
    uint32_t finite;   /* the largest finite magnitude */
    uint32_t infinite; /* the magnitude of infinity; `finite` where there is none */
    uint32_t overflow; /* what a larger result becomes: infinity, or `finite` to saturate */
};

/* Such a type has no infinity and no -0, whose code is its one NaN. */
GDA_DEVICE bool gda_is_fnuz(gda_type type)
{
    return type >= GDA_FLOAT8_E4M3_FNUZ;
}

GDA_DEVICE struct gda_format gda_format_of(gda_type type)
{
    struct gda_format half = {16, 10, 15, 0x7bff, 0x7c00, 0x7c00};
    struct gda_format e4m3 = {8, 3, 7, 0x7e, 0x7e, 0x7e};
    struct gda_format e5m2 = {8, 2, 15, 0x7b, 0x7c, 0x7b};
    struct gda_format e4m3_fnuz = {8, 3, 8, 0x7f, 0x7f, 0x7f};
    struct gda_format e5m2_fnuz = {8, 2, 16, 0x7f, 0x7f, 0x7f};

    if (gda_is_fnuz(type))
        return type == GDA_FLOAT8_E4M3_FNUZ ? e4m3_fnuz : e5m2_fnuz;
    return type == GDA_FLOAT16 ? half : type == GDA_FLOAT8_E4M3 ? e4m3 : e5m2;
}

/* The fp32 number whose last place is worth as much as the format's smallest subnormal. */
GDA_DEVICE uint32_t gda_subnormal_anchor(struct gda_format format)
{
    return (127 + 24 - format.bias - format.mantissa) << 23;
}

GDA_DEVICE uint32_t gda_small_decode(gda_type type, uint32_t code)
{
    if (type == GDA_BFLOAT16)
        return code << 16;
    float value = 0;
    if (gda_arch_decode(type, code, &value))
        return gda_bits_of(value);

    struct gda_format format = gda_format_of(type);
    uint32_t sign = code >> (format.width - 1) << 31;
    uint32_t magnitude = code & ((1U << (format.width - 1)) - 1);
    uint32_t anchor = gda_subnormal_anchor(format);
    uint32_t subnormal = gda_bits_of(gda_float_of(anchor + magnitude) - gda_float_of(anchor));
    uint32_t bits = (magnitude << (23 - format.mantissa)) + ((127 - format.bias) << 23);

    bits = magnitude >> format.mantissa ? bits : subnormal;
    bits = magnitude > format.finite ? 0x7f800000 : bits;
    bool nan = gda_is_fnuz(type) ? code == 0x80 : magnitude > format.infinite;
    return sign | (nan ? 0x7fc00000 : bits);
}

/* Drops the last `places` bits, to nearest even. */
GDA_DEVICE uint32_t gda_round_off(uint32_t bits, unsigned places)
{
    return (bits + (1U << (places - 1)) - 1 + (bits >> places & 1)) >> places;
}

GDA_DEVICE uint32_t gda_small_encode(gda_type type, uint32_t bits)
{
    uint16_t converted = 0;
    if (gda_arch_encode(type, gda_float_of(bits), &converted))
        return converted;

    uint32_t magnitude = bits & 0x7fffffff;
    bool nan = magnitude > 0x7f800000;
    if (type == GDA_BFLOAT16)
        return nan ? 0x7fff : gda_round_off(bits, 16);

    struct gda_format format = gda_format_of(type);
    uint32_t anchor = gda_subnormal_anchor(format), sign = 1U << (format.width - 1);
    uint32_t subnormal = gda_bits_of(gda_float_of(magnitude) + gda_float_of(anchor)) - anchor;
    uint32_t code = gda_round_off(magnitude - ((127 - format.bias) << 23), 23 - format.mantissa);

    code = magnitude < (128 - format.bias) << 23 ? subnormal : code;
    code = code > format.finite ? format.overflow : code;
    if (gda_is_fnuz(type) && (nan || !code))
        return nan ? sign : 0;
    return nan ? sign - 1 : code | (bits >> (32 - format.width) & sign);
}
