/* Stands in for libFuzzer in ordinary builds: runs a target on each file, whole, cut short at every
 * line, and with each line left out. */
#include <stdio.h>
#include <string.h>

#include "tests/fuzz/fuzz.h"

int main(int argc, char **argv)
{
    static uint8_t text[1 << 16], edited[sizeof(text)];

    for (int i = 1; i < argc; i++) {
        FILE *file = fopen(argv[i], "rb");
        if (!file) {
            perror(argv[i]);
            return 1;
        }
        size_t size = fread(text, 1, sizeof(text), file);
        fclose(file);
        LLVMFuzzerTestOneInput(text, size);
        for (size_t start = 0, end = 1; end <= size; end++) {
            if (text[end - 1] != '\n')
                continue;
            memcpy(edited, text, start);
            memcpy(edited + start, text + end, size - end);
            LLVMFuzzerTestOneInput(edited, start);
            LLVMFuzzerTestOneInput(edited, size - (end - start));
            start = end;
        }
    }
    return argc > 1 ? 0 : 1;
}
