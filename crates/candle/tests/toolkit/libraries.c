// What candle needs besides the stand-in for the driver: enough of cuBLAS and cuRAND to open a
// device, and its two copy kernels, after unary.cu and fill.cu. Any other kernel is not found.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_FOUND = 500 };

int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t bytes, void *stream);
int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t bytes, void *stream);

int cublasCreate_v2(void **handle) { *handle = handle; return OK; }
int cublasSetStream_v2(void) { return OK; }
int cublasDestroy_v2(void) { return OK; }
int curandCreateGenerator(void **generator) { *generator = generator; return OK; }
int curandSetStream(void) { return OK; }
int curandSetPseudoRandomGeneratorSeed(void) { return OK; }
int curandDestroyGenerator(void) { return OK; }

// A module is its list of names, and a kernel is its place in that.
int cuModuleLoadData(char **module, const char *names) { *module = strdup(names); return OK; }
int cuModuleUnload(char *module) { free(module); return OK; }

int cuModuleGetFunction(char **kernel, char *module, const char *name) {
    for (*kernel = module; (*kernel = strstr(*kernel, name)); ++*kernel)
        if ((*kernel)[strlen(name)] == '\n') return OK;
    return NOT_FOUND;
}

#define ARGUMENT(type, index) (*(type *)arguments[index])

static void copy2d(size_t width, void **arguments, void *stream) {
    uint64_t from = ARGUMENT(uint64_t, 0), to = ARGUMENT(uint64_t, 1);
    for (size_t row = 0; row < ARGUMENT(uint32_t, 2); row++)
        cuMemcpyDtoDAsync_v2(to + row * ARGUMENT(uint32_t, 5) * width,
                             from + row * ARGUMENT(uint32_t, 4) * width,
                             ARGUMENT(uint32_t, 3) * width, stream);
}

static void ucopy(size_t width, void **arguments, void *stream) {
    size_t axes = ARGUMENT(size_t, 1), dims[2 * axes], *strides = dims + axes;
    cuMemcpyDtoHAsync_v2(dims, ARGUMENT(uint64_t, 2), sizeof dims, stream);
    size_t run = strides[axes - 1] == 1 ? dims[axes - 1] : 1;
    for (size_t index = 0; index < ARGUMENT(size_t, 0); index += run) {
        size_t at = 0, rest = index;
        for (size_t axis = axes; axis--; rest /= dims[axis]) at += rest % dims[axis] * strides[axis];
        cuMemcpyDtoDAsync_v2(ARGUMENT(uint64_t, 4) + index * width,
                             ARGUMENT(uint64_t, 3) + at * width, run * width, stream);
    }
}

int cuLaunchKernel(const char *kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   unsigned, void *stream, void **arguments) {
    size_t width = atoi(strpbrk(strchr(kernel, '_'), "123456789")) / 8;
    (kernel[0] == 'u' ? ucopy : copy2d)(width, arguments, stream);
    return OK;
}
