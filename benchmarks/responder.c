// A server that answers at once with replies made beforehand, so that a client reaches its own limit first.
//
//     responder FOLDER TOKENS GAP_US
//
// It prints its port on loopback, and there speaks HTTP/1.1 and gRPC. benchmarks/responder.py writes the replies into
// FOLDER. A chat completion is a stream of TOKENS tokens, GAP_US apart. It serves only well-behaved clients whose
// requests are small: it ignores their flow control, and takes each DATA frame for one message.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { DATA = 0, HEADERS = 1, SETTINGS = 4, PING = 6, WINDOW_UPDATE = 8, END_STREAM = 1, ACK = 1, END_HEADERS = 4 };
enum { MAX_FILES = 1 << 16, IN_BYTES = 1 << 18, OUT_BYTES = 1 << 20, ID_BYTES = 12, GAP_BUCKETS = 1 << 20 };
#define LITERAL(text) ((Bytes){text, sizeof text - 1})

typedef struct { char *data; size_t size; } Bytes;
typedef struct { const char *request; Bytes reply; } Route;  // `request` is text that the request's head holds.

typedef struct Connection {
  int file;
  bool http2;
  char *unread;
  size_t unread_size;
  int table_entries;        // How many headers we have put in the client's HPACK table.
  uint32_t control_stream;  // The latest gRPC call that is no inference, and its reply.
  Bytes control_reply;
  int tokens_left;  // Above 0 while the connection is in the queue of token streams.
  uint64_t due_ns, sent_ns;
  struct Connection *next;
} Connection;

// The file FOLDER/record, which the benchmark reads meanwhile.
static struct { uint64_t replies, gaps_by_us[GAP_BUCKETS]; } *record;

static Bytes http_infer, http_missing, grpc_infer, grpc_stream, chat_start, chat_end, chat_tokens[2];
static Route http_routes[3], grpc_routes[3];
static size_t id_offset;  // Of the request's id in `grpc_stream`.
static int tokens;
static uint64_t gap_ns;
static Connection *queue_first, *queue_last;  // All gaps are equal, so the order of arrival is the order of due times.
static char in[2 * IN_BYTES + 1], out[OUT_BYTES];
static size_t out_size;

static uint64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static Bytes map(const char *name) {
  int file = open(name, O_RDWR);
  if (file < 0) err(1, "%s", name);
  size_t size = lseek(file, 0, SEEK_END);
  char *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
  if (data == MAP_FAILED) err(1, "%s", name);
  close(file);
  return (Bytes){data, size};
}

// Sockets block, so a write is whole unless the client has gone, which the next read shows.
static void flush(Connection *to) {
  if (out_size) send(to->file, out, out_size, MSG_NOSIGNAL);
  out_size = 0;
}

static char *put(Bytes bytes) {
  out_size += bytes.size;
  return memcpy(out + out_size - bytes.size, bytes.data, bytes.size);
}

static Bytes route(Route routes[3], char *head, size_t size) {
  for (Route *each = routes; each < routes + 3; each++)
    if (memmem(head, size, each->request, strlen(each->request))) return each->reply;
  return (Bytes){0};
}

// Token streams

static void enqueue(Connection *stream) {
  stream->due_ns = now_ns() + gap_ns, stream->next = NULL;
  *(queue_first ? &queue_last->next : &queue_first) = stream;
  queue_last = stream;
}

static void send_due_tokens(void) {
  while (queue_first && queue_first->due_ns <= now_ns()) {
    Connection *stream = queue_first;
    queue_first = stream->next;
    if (stream->file < 0) {
      free(stream);
      continue;
    }
    uint64_t at_ns = now_ns(), gap_us = (at_ns - stream->sent_ns) / 1000;
    if (stream->tokens_left < tokens) record->gaps_by_us[gap_us < GAP_BUCKETS ? gap_us : GAP_BUCKETS - 1]++;
    stream->sent_ns = at_ns;
    record->replies++;
    put(chat_tokens[stream->tokens_left % 2]);
    if (--stream->tokens_left) enqueue(stream);
    else put(chat_end);
    flush(stream);
  }
}

// The two protocols. Each function answers one request or frame and returns its size, or 0 if it is not whole yet.

static size_t answer_http1(Connection *from, char *data, size_t size) {
  char *end = memmem(data, size, "\r\n\r\n", 4);
  if (!end) return 0;
  size_t head_size = end + 4 - data;
  char *length = memmem(data, head_size, "\ncontent-length:", 16) ?: memmem(data, head_size, "\nContent-Length:", 16);
  size_t whole = head_size + (length ? strtoul(length + 16, NULL, 10) : 0);
  if (whole > size) return 0;
  if (!strncmp(data, "POST /v2/models/", 16)) {
    record->replies++;
    put(http_infer);
  } else if (!strncmp(data, "POST /v1/chat/", 14)) {
    put(chat_start);
    from->tokens_left = tokens;
    enqueue(from);
  } else {
    Bytes reply = route(http_routes, data, head_size);
    put(reply.data ? reply : http_missing);
  }
  return whole;
}

static char *put_frame(int kind, int flags, uint32_t stream, Bytes payload) {
  uint32_t word = htonl(payload.size << 8 | kind), id = htonl(stream);
  put((Bytes){(char *)&word, 4}), put((Bytes){&(char){flags}, 1}), put((Bytes){(char *)&id, 4});
  return put(payload);
}

static void put_window_update(uint32_t stream, uint32_t increment) {
  if (increment) put_frame(WINDOW_UPDATE, 0, stream, (Bytes){(char *)&(uint32_t){htonl(increment)}, 4});
}

static size_t answer_http2(Connection *from, char *data, size_t size, uint32_t *consumed) {
  if (size < 9) return 0;
  uint32_t word, stream;
  memcpy(&word, data, 4), memcpy(&stream, data + 5, 4);
  word = ntohl(word), stream = ntohl(stream);
  int kind = word & 0xff, flags = data[4];
  Bytes payload = {data + 9, word >> 8};
  if (9 + payload.size > size) return 0;
  if (kind == SETTINGS && !(flags & ACK)) put_frame(SETTINGS, ACK, 0, LITERAL(""));
  if (kind == PING && !(flags & ACK)) put_frame(PING, ACK, 0, payload);
  if (kind == HEADERS) {
    // grpcio, which makes the control calls, spells a path out the first time, so no HPACK decoder is needed.
    Bytes reply = route(grpc_routes, payload.data, payload.size);
    if (reply.data) from->control_stream = stream, from->control_reply = reply;
    Bytes heads[] = {LITERAL("\x88\x5f\020application/grpc"), LITERAL("\x88\xbe"), LITERAL("\x88\xbf")};
    put_frame(HEADERS, END_HEADERS, stream, heads[from->table_entries]);
    from->table_entries = from->table_entries ?: 1;
  }
  if (kind != DATA) return 9 + payload.size;
  *consumed += payload.size;
  if (payload.size && stream == from->control_stream) {
    put_frame(DATA, 0, stream, from->control_reply);
  } else if (payload.size && flags & END_STREAM) {
    record->replies++;
    put_frame(DATA, 0, stream, grpc_infer);
  } else if (payload.size >= ID_BYTES) {  // On a stream, loadgen's message ends with its id.
    record->replies++;
    put_window_update(stream, payload.size);
    memcpy(put_frame(DATA, 0, stream, grpc_stream) + id_offset, payload.data + payload.size - ID_BYTES, ID_BYTES);
  }
  if (flags & END_STREAM) {
    Bytes trailers = from->table_entries == 2 ? LITERAL("\xbe") : LITERAL("\x40\013grpc-status\0010");
    put_frame(HEADERS, END_HEADERS | END_STREAM, stream, trailers);
    from->table_entries = 2;
  }
  return 9 + payload.size;
}

static void serve(Connection *from) {
  size_t size = from->unread_size, position = 0, used;
  if (size) memcpy(in, from->unread, size);
  ssize_t got = size < IN_BYTES ? read(from->file, in + size, IN_BYTES) : 0;
  if (got <= 0) {
    close(from->file), free(from->unread);
    from->file = -1;
    if (!from->tokens_left) free(from);
    return;
  }
  size += got;
  if (!from->http2 && size >= 24 && !memcmp(in, "PRI * HTTP/2.0", 14)) {
    from->http2 = true, position = 24;
    put_frame(SETTINGS, 0, 0, LITERAL("\0\3\0\1\0\0\0\4\x40\0\0\0"));  // 65,536 streams, with windows of 1 GiB.
    put_window_update(0, 1 << 30);
  }
  uint32_t consumed = 0;
  do {
    char *data = in + position;
    used = from->http2 ? answer_http2(from, data, size - position, &consumed) : answer_http1(from, data, size - position);
    position += used;
    if (out_size > OUT_BYTES / 2) flush(from);
  } while (used && position < size);
  put_window_update(0, consumed);
  flush(from);
  if ((from->unread_size = size - position))
    from->unread = memcpy(realloc(from->unread, size - position), in + position, size - position);
}

static void load_replies(void) {
  record = (void *)map("record").data;
  http_infer = map("http_infer"), http_missing = map("http_missing");
  http_routes[0] = (Route){"GET /v2 ", map("http_server")};
  http_routes[1] = (Route){"/config ", map("http_config")};
  http_routes[2] = (Route){"GET /v2/models/", map("http_metadata")};
  grpc_infer = map("grpc_infer"), grpc_stream = map("grpc_stream");
  grpc_routes[0] = (Route){"/ServerMetadata", map("grpc_server")};
  grpc_routes[1] = (Route){"/ModelConfig", map("grpc_config")};
  grpc_routes[2] = (Route){"/ModelMetadata", map("grpc_metadata")};
  id_offset = (char *)memmem(grpc_stream.data, grpc_stream.size, "############", ID_BYTES) - grpc_stream.data;
  chat_start = map("chat_start"), chat_end = map("chat_end");
  chat_tokens[0] = map("chat_short_token"), chat_tokens[1] = map("chat_long_token");
}

int main(int count, char **arguments) {
  if (count != 4 || chdir(arguments[1])) errx(2, "usage: responder FOLDER TOKENS GAP_US");
  tokens = atoi(arguments[2]), gap_ns = atoll(arguments[3]) * 1000;
  load_replies();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_TIMERSLACK, 1);
  struct rlimit files;
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  int listener = socket(AF_INET, SOCK_STREAM, 0), poller = epoll_create1(0);
  setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));  // Accepted sockets inherit it.
  if (bind(listener, (void *)&address, sizeof address) || listen(listener, MAX_FILES)) err(1, "listen");
  getsockname(listener, (void *)&address, &(socklen_t){sizeof address});
  epoll_ctl(poller, EPOLL_CTL_ADD, listener, &(struct epoll_event){.events = EPOLLIN});
  printf("%d\n", ntohs(address.sin_port));
  fflush(stdout);

  for (struct epoll_event events[256];; send_due_tokens()) {
    int64_t wait_ns = queue_first ? (int64_t)(queue_first->due_ns - now_ns()) : 0;
    struct timespec wait = {wait_ns > 0 ? wait_ns / 1000000000 : 0, wait_ns > 0 ? wait_ns % 1000000000 : 0};
    int ready = epoll_pwait2(poller, events, 256, queue_first ? &wait : NULL, NULL);
    for (int index = 0; index < ready; index++) {
      Connection *connection = events[index].data.ptr;
      if (connection) {
        serve(connection);
      } else {
        connection = calloc(1, sizeof *connection);
        if ((connection->file = accept(listener, NULL, NULL)) < 0) err(1, "accept");
        epoll_ctl(poller, EPOLL_CTL_ADD, connection->file, &(struct epoll_event){EPOLLIN, {.ptr = connection}});
      }
    }
  }
}
