/* Preloaded: counts the tensor bytes that libc10 has live, apart from the probe. At exit a process appends its peak to
   $TENSOR_PEAK_FILE. Past $TENSOR_LIMIT_BYTES an allocation fails, as it would on a device. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SLOTS (1 << 20)
extern void __libc_free(void*);
extern void* __libc_memalign(size_t, size_t);

static struct { void* block; size_t bytes; } table[SLOTS];
static size_t live, peak;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static size_t first_slot(void* block) { return ((size_t)block >> 6) * 0x9E3779B97F4A7C15ull >> 44; }

static int from_torch(void* caller) {
  static __thread void* known;
  Dl_info info;
  if (caller != known && dladdr(caller, &info) && strstr(info.dli_fname, "libc10")) known = caller;
  return caller == known;
}

int posix_memalign(void** out, size_t alignment, size_t bytes) {
  int counted = from_torch(__builtin_return_address(0));
  const char* limit = counted ? getenv("TENSOR_LIMIT_BYTES") : NULL;
  if (limit && live + bytes > strtoull(limit, NULL, 10)) return ENOMEM;
  if (!(*out = __libc_memalign(alignment, bytes))) return ENOMEM;
  if (!counted) return 0;
  pthread_mutex_lock(&mutex);
  size_t slot = first_slot(*out);
  while (table[slot].block) slot = (slot + 1) % SLOTS;
  table[slot].block = *out;
  live += table[slot].bytes = bytes;
  if (live > peak) peak = live;
  pthread_mutex_unlock(&mutex);
  return 0;
}

void free(void* block) {
  if (block && !((size_t)block & 63) && live) {
    pthread_mutex_lock(&mutex);
    for (size_t slot = first_slot(block), step = 0; step < 16; slot = (slot + 1) % SLOTS, step++)
      if (table[slot].block == block) {
        live -= table[slot].bytes;
        table[slot].block = NULL;
        break;
      }
    pthread_mutex_unlock(&mutex);
  }
  __libc_free(block);
}

__attribute__((destructor)) static void report(void) {
  const char* path = getenv("TENSOR_PEAK_FILE");
  FILE* file = path && peak ? fopen(path, "a") : NULL;
  if (file) fprintf(file, "%zu\n", peak), fclose(file);
}
