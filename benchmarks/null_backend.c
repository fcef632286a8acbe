// A Triton backend that ignores its inputs and computes nothing, so that a benchmark sees only client and transport.
// A model of it has no batch dimension and one output of fixed shape, which is read from its config.
// If NULL_ARRIVALS names a file of zeros, the monotonic time at which each request reaches the model goes there.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

// Triton's wheel has no headers. These follow tritonserver.h and tritonbackend.h, with every handle as void *.
typedef struct Error Error;
enum { MEMORY_CPU = 0, MEMORY_GPU = 2, ERROR_INVALID_ARG = 3, RESPONSE_COMPLETE_FINAL = 1, REQUEST_RELEASE_ALL = 1 };
Error *TRITONSERVER_ErrorNew(int code, const char *text);
void TRITONSERVER_ErrorDelete(Error *error);
Error *TRITONSERVER_MessageSerializeToJson(void *message, const char **json, size_t *size);
Error *TRITONSERVER_MessageDelete(void *message);
int TRITONSERVER_StringToDataType(const char *name);
uint32_t TRITONSERVER_DataTypeByteSize(int datatype);
Error *TRITONBACKEND_ModelConfig(void *model, uint32_t config_version, void **message);
Error *TRITONBACKEND_ModelInstanceModel(void *instance, void **model);
Error *TRITONBACKEND_ModelInstanceSetState(void *instance, void *state);
Error *TRITONBACKEND_ModelInstanceState(void *instance, void **state);
Error *TRITONBACKEND_ModelInstanceReportStatistics(void *instance, void *request, bool success, uint64_t start_ns,
                                                   uint64_t compute_start_ns, uint64_t compute_end_ns, uint64_t end_ns);
Error *TRITONBACKEND_ModelInstanceReportBatchStatistics(void *instance, uint64_t batch_size, uint64_t start_ns,
                                                        uint64_t compute_start_ns, uint64_t compute_end_ns,
                                                        uint64_t end_ns);
Error *TRITONBACKEND_ResponseNew(void **response, void *request);
Error *TRITONBACKEND_ResponseOutput(void *response, void **output, const char *name, int datatype, const int64_t *shape,
                                    uint32_t rank);
Error *TRITONBACKEND_OutputBuffer(void *output, void **buffer, uint64_t size, int *memory, int64_t *device);
Error *TRITONBACKEND_ResponseSend(void *response, uint32_t flags, Error *error);
Error *TRITONBACKEND_RequestRelease(void *request, uint32_t flags);

#define TRY(call) do { Error *failed = (call); if (failed) return failed; } while (0)
#define MAX_RANK 8

typedef struct {
  char name[64];
  int datatype;
  uint32_t rank;
  int64_t shape[MAX_RANK];
  uint64_t size;
} Output;

static uint64_t *arrivals, *arrivals_end;

static void map_arrivals(void) {
  const char *path = getenv("NULL_ARRIVALS");
  int file = path ? open(path, O_RDWR) : -1;
  if (file < 0) return;
  off_t size = lseek(file, 0, SEEK_END);
  void *memory = mmap(NULL, size, PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
  close(file);
  if (memory != MAP_FAILED) arrivals = memory, arrivals_end = arrivals + size / sizeof *arrivals;
}

// Triton writes a config with no spaces, and its fields in a fixed order.
static bool parse_output(const char *json, Output *output) {
  char datatype[16];
  const char *at = strstr(json, "\"output\":[");
  if (!at || sscanf(at, "\"output\":[{\"name\":\"%63[^\"]\",\"data_type\":\"TYPE_%15[^\"]", output->name, datatype) != 2)
    return false;
  output->datatype = TRITONSERVER_StringToDataType(datatype);
  output->size = TRITONSERVER_DataTypeByteSize(output->datatype);
  char *cursor = strchr(strstr(at, "\"dims\":"), '[');
  while (*cursor != ']') {
    int64_t length = strtoll(cursor + 1, &cursor, 10);
    if (length < 1 || output->rank == MAX_RANK) return false;
    output->shape[output->rank++] = length;
    output->size *= length;
  }
  return output->size > 0;
}

Error *TRITONBACKEND_ModelInstanceInitialize(void *instance) {
  void *model, *config;
  const char *text;
  size_t size;
  TRY(TRITONBACKEND_ModelInstanceModel(instance, &model));
  TRY(TRITONBACKEND_ModelConfig(model, 1, &config));
  TRY(TRITONSERVER_MessageSerializeToJson(config, &text, &size));
  char *json = strndup(text, size);
  Output *output = calloc(1, sizeof *output);
  bool parsed = parse_output(json, output);
  free(json);
  map_arrivals();
  TRY(TRITONSERVER_MessageDelete(config));
  TRY(TRITONBACKEND_ModelInstanceSetState(instance, output));
  return parsed ? NULL : TRITONSERVER_ErrorNew(ERROR_INVALID_ARG, "the null backend needs an output of fixed size");
}

Error *TRITONBACKEND_ModelInstanceFinalize(void *instance) {
  void *output;
  TRY(TRITONBACKEND_ModelInstanceState(instance, &output));
  free(output);
  return NULL;
}

static uint64_t monotonic_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static Error *add_output(void *response, const Output *output) {
  void *tensor, *buffer;
  int memory = MEMORY_CPU;
  int64_t device = 0;
  TRY(TRITONBACKEND_ResponseOutput(response, &tensor, output->name, output->datatype, output->shape, output->rank));
  TRY(TRITONBACKEND_OutputBuffer(tensor, &buffer, output->size, &memory, &device));
  // Stale bytes could be NaNs, which JSON cannot carry. But clearing a large output would be work.
  if (memory != MEMORY_GPU && output->size <= 4096) memset(buffer, 0, output->size);
  return NULL;
}

// Triton passes each HTTP reply to its thread over a socket pair, and drops it when that is full: at about 280.
// The pairs are made after the models are loaded. The kernel allows no more than net.core.wmem_max.
static void widen_socket_pairs(void) {
  static bool done;
  if (done) return;
  done = true;
  for (int file = 3, size = 4 << 20, family; file < 256; file++)
    if (!getsockopt(file, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family}) && family == AF_UNIX)
      setsockopt(file, SOL_SOCKET, SO_SNDBUF, &size, sizeof size);
}

// An error returned from here would hand the requests back to Triton, so a request's own goes into its response.
Error *TRITONBACKEND_ModelInstanceExecute(void *instance, void **requests, uint32_t count) {
  void *output;
  TRY(TRITONBACKEND_ModelInstanceState(instance, &output));
  widen_socket_pairs();
  for (void **request = requests; request < requests + count; request++) {
    uint64_t start = monotonic_ns();
    if (arrivals < arrivals_end) *arrivals++ = start;
    void *response = NULL;
    Error *error = TRITONBACKEND_ResponseNew(&response, *request);
    if (!error) error = add_output(response, output);
    uint64_t end = monotonic_ns();
    TRITONBACKEND_ModelInstanceReportStatistics(instance, *request, !error, start, start, end, end);
    if (!error) TRITONBACKEND_ModelInstanceReportBatchStatistics(instance, 1, start, start, end, end);
    if (response) TRITONBACKEND_ResponseSend(response, RESPONSE_COMPLETE_FINAL, error);
    if (error) TRITONSERVER_ErrorDelete(error);
    TRITONBACKEND_RequestRelease(*request, REQUEST_RELEASE_ALL);
  }
  return NULL;
}
