/* The CUDA runtime's memory calls for a machine with two GPUs that it does not have. See __init__.py.
 *
 * Each allocation is an anonymous file. Its "device" address is reserved but never readable, so code that touches GPU
 * memory from the host crashes, as it would on a GPU. Only cudaMemcpy reaches the bytes, and only within bounds.
 *
 * Built as it is, this is preloaded into every process. Triton gets nothing more, and so finds no GPU for its models.
 * Built with -DDEVICE_QUERIES, it gives the calls with which CuPy finds the GPUs.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum {
  SUCCESS = 0,
  ERROR_INVALID_VALUE = 1,
  ERROR_MEMORY_ALLOCATION = 2,
  ERROR_INITIALIZATION = 3,
  ERROR_NO_DEVICE = 100,
  ERROR_INVALID_DEVICE = 101,
  ERROR_PEER_ACCESS_UNSUPPORTED = 217,
  ERROR_INVALID_RESOURCE_HANDLE = 400,
};
enum { GPUS = 2 };
#define GPU_BYTES ((size_t)2 << 30)

/* Appends "monotonic_ns pid event value" to the file that STAND_IN_LOG names. */
static void note(const char *event, long value) {
  const char *path = getenv("STAND_IN_LOG");
  int log = path ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
  if (log < 0) return;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  dprintf(log, "%ld%09ld %d %s %ld\n", (long)now.tv_sec, now.tv_nsec, getpid(), event, value);
  close(log);
}

/* STAND_IN_FAIL=cudaMalloc:2 makes that call return that status. */
static int planned_failure(const char *call) {
  const char *plan = getenv("STAND_IN_FAIL");
  size_t length = strlen(call);
  return plan && !strncmp(plan, call, length) && plan[length] == ':' ? atoi(plan + length + 1) : SUCCESS;
}

#define FAIL_IF(status) do { int status_ = (status); if (status_) return status_; } while (0)

/* Fills in the physical GPU behind each of this process's numbers, and returns how many there are. */
static int visible_gpus(int physical[GPUS]) {
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  int count = 0;
  for (list = list ? list : "0,1"; count < GPUS && *list >= '0' && *list < '0' + GPUS; list += 2) {
    physical[count++] = *list - '0';
    if (list[1] != ',') break;
  }
  return count;
}

#ifdef DEVICE_QUERIES

int cudaGetDeviceCount(int *count) {
  FAIL_IF(planned_failure(__func__));
  *count = visible_gpus((int[GPUS]){0});
  return *count ? SUCCESS : ERROR_NO_DEVICE;
}

/* A cudaDeviceProp starts with a name and a UUID. GPU 1's UUID holds a zero byte, as one in sixteen does. */
int cudaGetDeviceProperties_v2(char *properties, int device) {
  int physical[GPUS];
  if (device < 0 || device >= visible_gpus(physical)) return ERROR_INVALID_DEVICE;
  memset(properties, 0, 1032);
  strcpy(properties, "stand-in");
  memset(properties + 256, physical[device] ? 0xbb : 0xaa, 16);
  if (physical[device]) properties[256 + 5] = 0;
  return SUCCESS;
}

int cudaDriverGetVersion(int *version) {
  const char *planned = getenv("STAND_IN_DRIVER");
  *version = planned ? atoi(planned) : 12020;
  return SUCCESS;
}

int cudaRuntimeGetVersion(int *version) {
  *version = 12020;
  return SUCCESS;
}

const char *cudaGetErrorName(int status) {
  static __thread char name[32];
  snprintf(name, sizeof name, "cudaError%d", status);
  return name;
}

const char *cudaGetErrorString(int status) { return "from the stand-in"; }

int cudaStreamCreateWithFlags(void **stream, unsigned flags) {
  *stream = malloc(1);
  return SUCCESS;
}

int cudaStreamIsCapturing(void *stream, int *capturing) {
  *capturing = 0;
  return SUCCESS;
}

int cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
  return (*pointer = malloc(size)) ? SUCCESS : ERROR_MEMORY_ALLOCATION;
}

int cudaFreeHost(void *pointer) {
  free(pointer);
  return SUCCESS;
}

#else

typedef struct Allocation {
  struct Allocation *next;
  char *address, *bytes;
  size_t size;
  int file, gpu, imported;
} Allocation;

/* A cudaIpcMemHandle_t. Like a real one, it is not text: it holds zero bytes, and ends in bytes above 127. */
typedef struct {
  int32_t pid, file, gpu;
  uint64_t size;
  unsigned char filler[40];
} IpcHandle;
_Static_assert(sizeof(IpcHandle) == 64, "CUDA_IPC_HANDLE_SIZE");

static Allocation *allocations;
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int current_device;
static pid_t context_owner;

/* The first call of a process makes its context. A forked child cannot use its parent's. */
static int enter(const char *call) {
  FAIL_IF(planned_failure(call));
  if (!context_owner) {
    context_owner = getpid();
    note("context", 0);
  }
  return context_owner == getpid() ? SUCCESS : ERROR_INITIALIZATION;
}

static int current_gpu(void) {
  int physical[GPUS];
  return current_device < visible_gpus(physical) ? physical[current_device] : -1;
}

/* A copy of the allocation that holds this address, with size 0 if there is none. */
static Allocation lookup(const void *address) {
  Allocation found = {0};
  pthread_mutex_lock(&allocations_lock);
  for (Allocation *each = allocations; each; each = each->next)
    if ((uintptr_t)address - (uintptr_t)each->address < each->size) found = *each;
  pthread_mutex_unlock(&allocations_lock);
  return found;
}

static int map(void **address, int file, size_t size, int imported) {
  Allocation *made = malloc(sizeof *made);
  *made = (Allocation){.size = size, .file = file, .gpu = current_gpu(), .imported = imported};
  made->bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  made->address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (made->bytes == MAP_FAILED || made->address == MAP_FAILED) abort();
  pthread_mutex_lock(&allocations_lock);
  made->next = allocations;
  allocations = made;
  pthread_mutex_unlock(&allocations_lock);
  *address = made->address;
  return SUCCESS;
}

static int unmap(void *address, int imported) {
  pthread_mutex_lock(&allocations_lock);
  Allocation **link = &allocations;
  while (*link && ((*link)->address != address || (*link)->imported != imported)) link = &(*link)->next;
  Allocation *gone = *link;
  if (gone) *link = gone->next;
  pthread_mutex_unlock(&allocations_lock);
  if (!gone) return note("misuse:bad-pointer-released", 0), ERROR_INVALID_VALUE;
  /* Each importer holds a shared lock on the file until it closes its handle, or dies. */
  if (!imported && flock(gone->file, LOCK_EX | LOCK_NB)) note("misuse:freed-while-mapped", gone->size);
  note(imported ? "close" : "free", gone->size);
  munmap(gone->address, gone->size);
  munmap(gone->bytes, gone->size);
  close(gone->file);
  free(gone);
  return SUCCESS;
}

int cudaSetDevice(int device) {
  if (device < 0 || device >= visible_gpus((int[GPUS]){0})) return ERROR_INVALID_DEVICE;
  FAIL_IF(enter(__func__));
  current_device = device;
  return SUCCESS;
}

int cudaGetDevice(int *device) {
  *device = current_device;
  return SUCCESS;
}

int cudaMemGetInfo(size_t *available, size_t *total) {
  FAIL_IF(enter(__func__));
  *available = *total = GPU_BYTES;
  return SUCCESS;
}

int cudaMalloc(void **address, size_t size) {
  FAIL_IF(enter(__func__));
  if (size > GPU_BYTES) return ERROR_MEMORY_ALLOCATION;
  int file = memfd_create("gpu", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, size)) abort();
  note("malloc", size);
  return map(address, file, size, 0);
}

int cudaFree(void *address) { return address ? unmap(address, 0) : SUCCESS; }

int cudaIpcGetMemHandle(IpcHandle *handle, void *address) {
  FAIL_IF(enter(__func__));
  Allocation found = lookup(address);
  if (!found.size || found.address != address || found.imported) return ERROR_INVALID_VALUE;
  memset(handle, 0, sizeof *handle);
  handle->pid = getpid(), handle->file = found.file, handle->gpu = found.gpu, handle->size = found.size;
  memset(handle->filler + 20, 0xfe, 20);
  return SUCCESS;
}

/* The two GPUs have no peer access, so a handle opens only on the GPU that it came from. */
int cudaIpcOpenMemHandle(void **address, IpcHandle handle, unsigned flags) {
  FAIL_IF(enter(__func__));
  if (handle.pid == getpid() || handle.filler[39] != 0xfe) return ERROR_INVALID_RESOURCE_HANDLE;
  if (handle.gpu != current_gpu()) return ERROR_PEER_ACCESS_UNSUPPORTED;
  char path[48];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.file);
  int file = open(path, O_RDWR | O_CLOEXEC);
  if (file < 0) return ERROR_INVALID_RESOURCE_HANDLE;
  flock(file, LOCK_SH);
  note("open", handle.size);
  return map(address, file, handle.size, 1);
}

int cudaIpcCloseMemHandle(void *address) { return unmap(address, 1); }

/* Where the host can reach these bytes, or NULL if they run past the end of their allocation. */
static void *reachable(const void *address, size_t size) {
  Allocation found = lookup(address);
  if (!found.size) return (void *)address;
  size_t offset = (const char *)address - found.address;
  return size <= found.size - offset ? found.bytes + offset : NULL;
}

int cudaMemcpy(void *target, const void *source, size_t size, int direction) {
  FAIL_IF(enter("cudaMemcpy"));
  if (!size) return SUCCESS;
  void *to = reachable(target, size), *from = reachable(source, size);
  if (!to || !from) return note("misuse:copy-out-of-bounds", size), ERROR_INVALID_VALUE;
  memmove(to, from, size);
  return SUCCESS;
}

int cudaMemcpyAsync(void *target, const void *source, size_t size, int direction, void *stream) {
  return cudaMemcpy(target, source, size, direction);
}

/* A cudaPointerAttributes starts with the kind of memory, where 2 is a GPU's, and then the device. */
int cudaPointerGetAttributes(int attributes[6], const void *address) {
  memset(attributes, 0, 6 * sizeof(int));
  attributes[0] = lookup(address).size ? 2 : 0;
  attributes[1] = current_device;
  return SUCCESS;
}

int cudaStreamSynchronize(void *stream) { return SUCCESS; }

int cudaDeviceSynchronize(void) { return SUCCESS; }

/* Triton checks a region's size with driver calls, which it asks the runtime for by name. */
static int address_range(void **base, size_t *size, const void *address) {
  Allocation found = lookup(address);
  if (base) *base = found.address;
  *size = found.size;
  return found.size ? SUCCESS : ERROR_INVALID_VALUE;
}

static int range_size_attribute(size_t *size, int attribute, const void *address) {
  enum { CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12 };
  return attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE ? address_range(NULL, size, address) : ERROR_INVALID_VALUE;
}

static int error_string(int status, const char **text) {
  *text = "from the stand-in";
  return SUCCESS;
}

int cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags, int *result) {
  if (!strcmp(name, "cuMemGetAddressRange")) *function = address_range;
  else if (!strcmp(name, "cuPointerGetAttribute")) *function = range_size_attribute;
  else if (!strcmp(name, "cuGetErrorString")) *function = error_string;
  else return ERROR_INVALID_VALUE;
  if (result) *result = SUCCESS;
  return SUCCESS;
}

#endif
