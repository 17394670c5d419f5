// Runs one GPU kernel launch on the host: the request comes on standard input, and the
// output buffers go to standard output. See ropegen/verify/host/emulator.py for the format.
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "types.h"

namespace host {

constexpr int simd_width = 32;
constexpr int max_exchanges = 256;
constexpr int time_limit_seconds = 60;
constexpr int max_buffers = 31; // Metal's limit.

static Thread current;
static uint32_t lane;

[[noreturn]] static void fail(const char* message) {
  fputs(message, stderr);
  exit(3);
}

// Lanes cooperate by replay. Each pass runs every lane from its start up to the first
// exchange that the group has not made yet, so a kernel must not read its own output.
// A lane may finish early, so long as no other reads from it.
static float offered[max_exchanges][simd_width];
// Where in the code each lane made each exchange; null if it made none.
static void* sites[max_exchanges][simd_width];
static int exchanges_made, exchanges_seen;
static jmp_buf suspended;

__attribute__((noinline)) float shuffle_xor(float value, uint32_t mask) {
  const int exchange = exchanges_seen++;
  const uint32_t source = lane ^ mask;
  if (exchange == exchanges_made) {
    offered[exchange][lane] = value;
    sites[exchange][lane] = __builtin_return_address(0);
    _longjmp(suspended, 1);
  }
  if (source >= simd_width || sites[exchange][source] != sites[exchange][lane]) {
    fail("a lane left early or missed a SIMD-group operation");
  }
  return offered[exchange][source];
}

// Returns whether the lane waits at an exchange.
static bool run_lane(Kernel kernel, void** buffers) {
  exchanges_seen = 0;
  if (_setjmp(suspended)) return true;
  kernel(buffers, current);
  return false;
}

static void run_simd_group(Kernel kernel, void** buffers, const Thread* threads, int size) {
  for (exchanges_made = 0; exchanges_made < max_exchanges; exchanges_made++) {
    memset(sites[exchanges_made], 0, sizeof sites[0]);
    bool is_waiting = false;
    for (lane = 0; lane < (uint32_t)size; lane++) {
      current = threads[lane];
      is_waiting |= run_lane(kernel, buffers);
    }
    if (!is_waiting) return;
  }
  fail("too many SIMD-group operations");
}

struct Launch {
  int64_t kernel, grid[3], group[3], rounds_up, buffers;
};

static void run_threadgroup(Kernel kernel, void** buffers, const Launch& l, uint3 at) {
  const uint32_t place[3] = {at.x, at.y, at.z};
  uint32_t start[3], size[3];
  for (int d = 0; d < 3; d++) {
    start[d] = place[d] * l.group[d];
    const bool is_cut = !l.rounds_up && start[d] + l.group[d] > l.grid[d];
    size[d] = is_cut ? l.grid[d] - start[d] : l.group[d];
  }
  Thread threads[simd_width];
  const uint32_t total = size[0] * size[1] * size[2];
  for (uint32_t i = 0; i < total; i++) {
    const uint3 in = {i % size[0], i / size[0] % size[1], i / size[0] / size[1]};
    threads[i % simd_width] = {
        {start[0] + in.x, start[1] + in.y, start[2] + in.z},
        {(uint32_t)l.grid[0], (uint32_t)l.grid[1], (uint32_t)l.grid[2]},
        in,
        {size[0], size[1], size[2]},
        at,
        i % simd_width};
    if (i % simd_width == simd_width - 1 || i == total - 1) {
      run_simd_group(kernel, buffers, threads, i % simd_width + 1);
    }
  }
}

struct Buffer {
  int64_t bytes, origin, is_output;
};

// A copy with forbidden memory right before it or right after it.
static char* fence(const char* data, const Buffer& buffer, bool at_end) {
  const size_t page = getpagesize(), guard = 1 << 24;
  const size_t room = (buffer.bytes / page + 1) * page;
  void* all = mmap(nullptr, room + 2 * guard, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (all == MAP_FAILED) fail("out of memory");
  char* usable = (char*)all + guard;
  mprotect(usable, room, PROT_READ | PROT_WRITE);
  char* copy = at_end ? usable + room - buffer.bytes : usable;
  memcpy(copy, data, buffer.bytes);
  if (!buffer.is_output) mprotect(usable, room, PROT_READ);
  return copy;
}

static void receive(void* into, size_t bytes) {
  if (fread(into, 1, bytes, stdin) != bytes) fail("the request is cut short");
}

static int serve(const Kernel* kernels) {
  alarm(time_limit_seconds);
  Launch l;
  receive(&l, sizeof l);
  if (l.buffers > max_buffers) fail("more buffers than Metal can bind");
  static Buffer buffers[max_buffers];
  static char* data[max_buffers];
  for (int i = 0; i < l.buffers; i++) {
    receive(&buffers[i], sizeof(Buffer));
    receive(data[i] = (char*)malloc(buffers[i].bytes), buffers[i].bytes);
  }
  for (int d = 0; d < 3; d++) l.group[d] = l.group[d] < l.grid[d] ? l.group[d] : l.grid[d];
  char* copies[2][max_buffers];
  for (int at_end = 0; at_end < 2; at_end++) {
    void* pointers[max_buffers];
    for (int i = 0; i < l.buffers; i++) {
      copies[at_end][i] = fence(data[i], buffers[i], at_end);
      pointers[i] = copies[at_end][i] + buffers[i].origin;
    }
    for (uint32_t z = 0; z * l.group[2] < l.grid[2]; z++)
      for (uint32_t y = 0; y * l.group[1] < l.grid[1]; y++)
        for (uint32_t x = 0; x * l.group[0] < l.grid[0]; x++)
          run_threadgroup(kernels[l.kernel], pointers, l, {x, y, z});
  }
  for (int i = 0; i < l.buffers; i++) {
    if (!buffers[i].is_output) continue;
    if (memcmp(copies[0][i], copies[1][i], buffers[i].bytes)) {
      fail("the result depends on where the buffers lie in memory");
    }
    fwrite(copies[0][i], 1, buffers[i].bytes, stdout);
  }
  return 0;
}

// Turns an untyped buffer into a kernel argument: a pointer, a reference or a value.
template <typename T> struct Argument {
  static T from(void* buffer) { return *(T*)buffer; }
};
template <typename T> struct Argument<T&> {
  static T& from(void* buffer) { return *(T*)buffer; }
};
template <typename T> struct Argument<T*> {
  static T* from(void* buffer) { return (T*)buffer; }
};

} // namespace host
