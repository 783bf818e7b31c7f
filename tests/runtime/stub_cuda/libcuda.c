/* A libcuda.so.1 with two H100s. It refuses what NVIDIA's cuda.h forbids, reports each launch, and computes nothing. */

#include <cuda.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 2, SHARED_BY_DEFAULT = 49152, SHARED_BY_OPT_IN = 232448, SHARED_RESERVED = 1024, REGISTERS = 65536 };
enum { MAX_PARAMETERS = 512, MAX_RANK = 5 };
/* Records of a cubin's .nv.info sections, as `cuobjdump -elf` shows them. */
enum { HAS_PAYLOAD = 4, REQUIRED_THREADS = 0x10, PARAMETER = 0x17, REGISTER_COUNT = 0x2f };

struct CUctx_st { int device; };
struct CUstream_st { CUcontext context; };
struct CUfunc_st {
  CUcontext context;
  char *name;
  unsigned threads, registers, static_shared, dynamic_shared_limit, parameters, sizes[MAX_PARAMETERS];
};
struct CUmod_st { struct CUfunc_st function; }; /* Triton puts one kernel in each */

/* What a CUtensorMap holds here. Triton clears a bit of its second word. */
typedef struct {
  uint64_t address, unused, shape[MAX_RANK], strides[MAX_RANK];
  uint16_t box[MAX_RANK], rank;
} Map;
_Static_assert(sizeof(Map) <= sizeof(CUtensorMap), "a map must fit");

static struct CUctx_st contexts[DEVICES] = {{0}, {1}};
static __thread CUcontext current;
static __thread const char *complaint;
void (*stub_on_launch)(const char *json);

#define REQUIRE(condition, error) \
  do { if (!(condition)) return complaint = "CUDA_ERROR_" #error ": needs " #condition, CUDA_ERROR_##error; } while (0)
#define REQUIRE_DEVICE(device) REQUIRE(device >= 0 && device < DEVICES, INVALID_DEVICE)

CUresult cuGetErrorString(CUresult error, const char **text) { return *text = complaint, CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = 13000, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

/* Triton links to these, for printing from kernels. */
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return complaint = __func__, CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return complaint = __func__, CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuCtxGetDevice(CUdevice *device) {
  REQUIRE(current, INVALID_CONTEXT);
  return *device = current->device, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  REQUIRE_DEVICE(ordinal);
  return *device = ordinal, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  REQUIRE_DEVICE(device);
  return *context = &contexts[device], CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  REQUIRE_DEVICE(device);
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 0; break;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: *value = REGISTERS; break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = SHARED_BY_OPT_IN; break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = SHARED_BY_OPT_IN + SHARED_RESERVED; break;
  case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: *value = 1980000; break;
  case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = 2619000; break;
  case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 5120; break;
  default: REQUIRE(!"an attribute that the stub knows", INVALID_VALUE);
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  REQUIRE(current, INVALID_CONTEXT);
  *stream = malloc(sizeof **stream);
  return (*stream)->context = current, CUDA_SUCCESS;
}

/* The host's memory serves as the device's. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  REQUIRE(current, INVALID_CONTEXT);
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER, INVALID_VALUE);
  return *(CUdeviceptr *)value = pointer, CUDA_SUCCESS;
}

static void read_records(CUfunction function, const unsigned char *at, const unsigned char *end) {
  while (at < end) {
    unsigned length = at[0] == HAS_PAYLOAD ? at[2] | at[3] << 8 : 0, words[3] = {0};
    memcpy(words, at + 4, length < sizeof words ? length : sizeof words);
    if (at[1] == REQUIRED_THREADS) function->threads = words[0];
    if (at[1] == REGISTER_COUNT) function->registers = words[1];
    if (at[1] == PARAMETER) function->sizes[words[1] % MAX_PARAMETERS] = words[2] >> 18, function->parameters++;
    at += 4 + length;
  }
}

static const char *after(const char *text, const char *prefix) {
  return strncmp(text, prefix, strlen(prefix)) ? NULL : text + strlen(prefix);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  const unsigned char *bytes = image;
  const Elf64_Ehdr *header = image;
  REQUIRE(current, INVALID_CONTEXT);
  REQUIRE(!memcmp(image, ELFMAG, SELFMAG) && header->e_machine == EM_CUDA, INVALID_IMAGE);
  unsigned architecture = header->e_flags >> (header->e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xff;
  REQUIRE(architecture == 90, NO_BINARY_FOR_GPU);

  *module = calloc(1, sizeof **module);
  CUfunction function = &(*module)->function;
  const Elf64_Shdr *sections = (const Elf64_Shdr *)(bytes + header->e_shoff);
  for (const Elf64_Shdr *one = sections; one < sections + header->e_shnum; one++) {
    const char *name = (const char *)bytes + sections[header->e_shstrndx].sh_offset + one->sh_name;
    if (after(name, ".nv.info")) read_records(function, bytes + one->sh_offset, bytes + one->sh_offset + one->sh_size);
    if (after(name, ".nv.info.")) function->name = strdup(after(name, ".nv.info."));
    if (after(name, ".nv.shared.") && one->sh_size > SHARED_RESERVED)
      function->static_shared = one->sh_size - SHARED_RESERVED;
  }
  REQUIRE(function->name && function->threads && function->registers && function->parameters, INVALID_IMAGE);
  function->context = current;
  function->dynamic_shared_limit = SHARED_BY_DEFAULT - function->static_shared;
  return CUDA_SUCCESS;
}

/* It is not freed, so that a later launch is refused and does not crash. */
CUresult cuModuleUnload(CUmodule module) { return module->function.context = NULL, CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  REQUIRE(!strcmp(name, module->function.name), NOT_FOUND);
  return *function = &module->function, CUDA_SUCCESS;
}

static unsigned most_threads(CUfunction function) {
  unsigned fitting = REGISTERS / ((function->registers + 7) / 8 * 8) / 32 * 32;
  return fitting < 1024 ? fitting : 1024;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  switch (attribute) {
  case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = function->registers; break;
  case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: *value = 0; break;
  case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = function->static_shared; break;
  case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = most_threads(function); break;
  default: REQUIRE(!"an attribute that the stub knows", INVALID_VALUE);
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
  REQUIRE(value >= 0 && value + function->static_shared <= SHARED_BY_OPT_IN, INVALID_VALUE);
  return function->dynamic_shared_limit = value, CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

CUresult cuTensorMapEncodeTiled(CUtensorMap *result, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  static const unsigned itemsizes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  REQUIRE(current, INVALID_CONTEXT);
  REQUIRE((uintptr_t)result % 64 == 0, INVALID_VALUE);
  REQUIRE(type < sizeof itemsizes / sizeof *itemsizes, INVALID_VALUE);
  REQUIRE(rank >= 1 && rank <= MAX_RANK, INVALID_VALUE);
  REQUIRE(address && (uintptr_t)address % 16 == 0, INVALID_VALUE);
  /* convgen needs no other forms, and they have further rules. */
  REQUIRE(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, NOT_SUPPORTED);
  REQUIRE(swizzle <= CU_TENSOR_MAP_SWIZZLE_128B, NOT_SUPPORTED);

  Map map = {.address = (uintptr_t)address, .rank = rank, .strides = {itemsizes[type]}};
  for (unsigned axis = 0; axis < rank; axis++) {
    REQUIRE(shape[axis] >= 1 && shape[axis] <= 1ull << 32, INVALID_VALUE);
    REQUIRE(box[axis] >= 1 && box[axis] <= 256, INVALID_VALUE);
    REQUIRE(steps[axis] >= 1 && steps[axis] <= 8, INVALID_VALUE);
    map.shape[axis] = shape[axis], map.box[axis] = box[axis];
  }
  for (unsigned axis = 0; axis + 1 < rank; axis++) {
    REQUIRE(strides[axis] % 16 == 0 && strides[axis] < 1ull << 40, INVALID_VALUE);
    map.strides[axis + 1] = strides[axis];
  }
  unsigned row_bytes = box[0] * itemsizes[type];
  REQUIRE(row_bytes % 16 == 0, INVALID_VALUE);
  REQUIRE(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || row_bytes <= 16u << swizzle, INVALID_VALUE);
  memcpy(memset(result, 0, sizeof *result), &map, sizeof map);
  return CUDA_SUCCESS;
}

/* Outermost axis first, as PyTorch has them: each one's size, stride in bytes, and box. */
static void write_map(FILE *out, const Map *map) {
  fprintf(out, "{\"address\": %lu, \"axes\": [", map->address);
  for (int axis = map->rank - 1; axis >= 0; axis--)
    fprintf(out, "[%lu, %lu, %u]%s", map->shape[axis], map->strides[axis], map->box[axis], axis ? ", " : "]}");
}

static void report(const CUlaunchConfig *config, CUfunction function, void **parameters) {
  char *text;
  size_t length;
  FILE *out = open_memstream(&text, &length);
  fprintf(out, "{\"name\": \"%s\", \"function\": %lu, \"device\": %d, \"stream\": %lu, ", function->name,
          (uintptr_t)function, current->device, (uintptr_t)config->hStream);
  fprintf(out, "\"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"shared\": %u, \"parameters\": [", config->gridDimX,
          config->gridDimY, config->gridDimZ, config->blockDimX, config->blockDimY, config->blockDimZ,
          config->sharedMemBytes);
  /* Like the real driver, it learns their number and sizes from the cubin, not from the caller. */
  for (unsigned index = 0; index < function->parameters; index++) {
    unsigned size = function->sizes[index];
    if (size == sizeof(CUtensorMap)) write_map(out, parameters[index]);
    else if (size == 8) fprintf(out, "%ld", *(int64_t *)parameters[index]);
    else if (size == 4) fprintf(out, "%d", *(int32_t *)parameters[index]);
    else fprintf(out, "\"%u bytes\"", size);
    fputs(index + 1 < function->parameters ? ", " : "]}", out);
  }
  fclose(out);
  stub_on_launch(text);
  free(text);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  REQUIRE(current, INVALID_CONTEXT);
  REQUIRE(function && function->context == current, INVALID_HANDLE);
  REQUIRE(!config->hStream || config->hStream->context == current, INVALID_HANDLE);
  REQUIRE(config->gridDimX >= 1 && config->gridDimX <= INT32_MAX, INVALID_VALUE);
  REQUIRE(config->gridDimY >= 1 && config->gridDimY <= 65535, INVALID_VALUE);
  REQUIRE(config->gridDimZ >= 1 && config->gridDimZ <= 65535, INVALID_VALUE);
  REQUIRE(config->blockDimX == function->threads && config->blockDimY == 1 && config->blockDimZ == 1, INVALID_VALUE);
  REQUIRE(config->blockDimX <= most_threads(function), LAUNCH_OUT_OF_RESOURCES);
  REQUIRE(config->sharedMemBytes <= function->dynamic_shared_limit, INVALID_VALUE);
  REQUIRE(parameters && !extra, INVALID_VALUE);
  REQUIRE(config->numAttrs == 0, NOT_SUPPORTED); /* clusters and cooperative launches have further rules */
  report(config, function, parameters);
  return CUDA_SUCCESS;
}
