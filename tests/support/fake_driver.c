// A stand-in for libcuda.so.1. It prints what it is asked to launch, so that tests see what cuda-bindings passes on.

#include <stdio.h>
#include <string.h>

typedef struct { int id, padding, value; } Attribute;
typedef struct { unsigned grid[3], block[3], shared; long stream; Attribute* attributes; unsigned count; } Config;
typedef struct { long function; unsigned grid[3], block[3], shared; long** arguments; } Node;

static long nodes;
static int contexts, capture_mode;

static void print_launch(long function, unsigned* sizes, long** arguments) {
  printf(" function %ld sizes", function);
  for (int i = 0; i < 7; i++) printf(" %u", sizes[i]);
  printf(" arguments %ld %ld\n", *arguments[0], *arguments[1]);
}

static int succeed() { return 0; }
static int make_handle(long* handle) { *handle = 7; return 0; }
static int get_device(int* device) { *device = 0; return 0; }
static int get_version(int* version) { *version = 13000; return 0; }
static int get_context(long* context) { *context = contexts ? 7 : 0; return 0; }
static int push_context() { contexts++; return 0; }
static int pop_context() { contexts--; return 0; }
static int exchange_mode(int* mode) { int old = capture_mode; capture_mode = *mode; *mode = old; return 0; }
static int make_stream(long* stream, int flags) { *stream = 100 + flags; return 0; }
static int set_attribute(long function, int name, int value) { printf("attribute %d is %d\n", name, value); return 0; }

static int load_module(long* module, char* image) {
  if (!contexts || capture_mode != 2) return 201;
  return strcmp(image, "too large") == 0 ? 2 : strncmp(image, "\177ELF", 4) ? 200 : make_handle(module);
}

static int launch_kernel(Config* config, long function, long** arguments) {
  printf("launch on %ld with %d contexts", config->stream, contexts);
  if (config->count) printf(" attribute %d is %d", config->attributes->id, config->attributes->value);
  print_launch(function, config->grid, arguments);
  return 0;
}

static int add_node(long* handle, long graph, long* before, size_t count, Node* node) {
  printf("node %ld after", *handle = ++nodes);
  for (size_t i = 0; i < count; i++) printf(" %ld", before[i]);
  print_launch(node->function, node->grid, node->arguments);
  return 0;
}

static int add_edge(long graph, long* from, long* to, unsigned char* edge, size_t count) {
  printf("%zu edge from %ld to %ld ports %d %d type %d\n", count, *from, *to, edge[0], edge[1], edge[2]);
  return 0;
}

static int set_node(long graph, long handle, Node* node) {
  printf("set node %ld", handle);
  print_launch(node->function, node->grid, node->arguments);
  return 0;
}

static int launch_graph(long graph, long stream) {
  printf("replay on %ld with %d contexts\n", stream, contexts);
  return 0;
}

static const struct { char* name; void* function; } FUNCTIONS[] = {
    {"cuInit", succeed}, {"cuDeviceGet", get_device}, {"cuDriverGetVersion", get_version},
    {"cuDevicePrimaryCtxRetain", make_handle}, {"cuCtxPushCurrent", push_context}, {"cuCtxPopCurrent", pop_context},
    {"cuCtxGetCurrent", get_context},
    {"cuThreadExchangeStreamCaptureMode", exchange_mode}, {"cuStreamCreate", make_stream},
    {"cuModuleLoadData", load_module}, {"cuModuleGetFunction", make_handle}, {"cuFuncSetAttribute", set_attribute},
    {"cuLaunchKernelEx", launch_kernel}, {"cuGraphCreate", make_handle}, {"cuGraphAddKernelNode", add_node},
    {"cuGraphAddDependencies", add_edge}, {"cuGraphInstantiateWithFlags", make_handle},
    {"cuGraphExecKernelNodeSetParams", set_node}, {"cuGraphLaunch", launch_graph},
    {"cuGraphDestroy", succeed}, {"cuGraphExecDestroy", succeed},
};

int cuGetProcAddress_v2(char* name, void** function) {
  *function = NULL;
  for (size_t i = 0; i < sizeof FUNCTIONS / sizeof *FUNCTIONS; i++) {
    if (strcmp(name, FUNCTIONS[i].name) == 0) *function = FUNCTIONS[i].function;
  }
  return 0;
}

// This runs when the library loads. Each line is written at once, so that a test can read it.
__attribute__((constructor)) static void start() { setvbuf(stdout, NULL, _IONBF, 0); }
