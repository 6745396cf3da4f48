"""How a budget is divided. Each share is a part of the memory that is still available.

Call one with that many bytes to get its own: `PAGES(available)`.
"""

from __future__ import annotations

from typing import NamedTuple

from tiga.storage.budgets import UNLIMITED, GiB, KiB, MiB


class Share(NamedTuple):
    part: float
    most: int = UNLIMITED  # bytes, beyond which more gains nothing

    def __call__(self, available: int) -> int:
        return min(int(available * self.part), self.most)


ALL = Share(1)

# Values.

RESULT = Share(1 / 2)  # a larger one goes to disk, and leaves room for the work that makes it
RESULT_BESIDE_STRIPE = Share(1 / 16)  # what it takes from a stripe means more passes over sources
EDGE_SCRATCH = Share(1 / 2, MiB)  # the engine's own edge values are read once, in order
REUSED_VALUE = Share(1 / 4)  # a value in use again returns to memory if several such would fit
PRODUCT_ON_NODES = Share(1 / 4)  # of RAM or disk: one layer, beside others and their gradients
LAYOUT = Share(1 / 8)  # each array of a transpose or of tiles, beside a graph that is in memory
LAYOUT_OF_FILE = Share(1 / 8, MiB)  # beside a graph on disk, only one too small to be worth a file
REPEATED_CALL = Share(1 / 64, 32 * MiB)  # all its values; for a larger one, planning hardly counts
NODE_TABLE = Share(1 / 2)  # an array with an entry for each node, which is updated at random
DEGREE_COUNTS = Share(3 / 4)  # the same, where the way without it is a sort of all the edges
CHECKPOINTS = Share(1 / 2)  # of a loop that runs backwards; the step itself needs the rest
LOOP_CEILING = Share(63 / 64)  # of the whole budget, up to which a loop keeps parts of files
POOL_SLACK = Share(1 / 8, 64 * MiB)  # of the whole budget: idle buffers above the peak so far
DEVICE_HEADROOM = Share(1 / 8, 512 * MiB)  # left on a GPU for code and for libraries' scratch

# Paged Torch tensors, as parts of the whole budget. Torch's own tensors are outside it.

ORDINARY_TENSOR = Share(1 / 64, MiB)  # a model has many at once: parameters, statistics, losses
WHOLE_RESULT = Share(1 / 4)  # of a call; Torch makes several more of its size from it
UNNOTICED_RESULT = (
    4 * MiB
)  # so little beside Torch itself that it stays whole in any budget of more
LIBRARIES = Share(1 / 12, 5 * MiB)  # what BLAS and malloc keep between the passes of an epoch
WHOLE_ARGUMENTS = Share(1 / 3)  # of a function that is not paged; its result needs as much again

# Passes.

ONE_PAGE = Share(1 / 2)  # a pass that needs no more than this is not cut into pages
COPIED_INPUT = Share(1 / 64, 256 * KiB)  # copying an input this small costs less than paging it
PAGES = Share(1 / 2)  # all pages in memory at once; the rest keeps other values from being evicted
LARGE_PAGES = Share(3 / 4)  # the same where longer is better, or where fixed costs are high
SHORT_PAGES = Share(7 / 8, 16 * MiB)  # the same in little room: a page has fixed costs
OFFSETS_AHEAD = Share(1 / 32, 512 * KiB)  # a short read checks the blocks at both its ends again
STRIPE = Share(15 / 16)  # each stripe reads all the sources, so it takes nearly everything
LEFT_FOR_PAGES = Share(1 / 8, 8 * MiB)  # what keeping whole arrays in memory must leave
SOURCE_BLOCK = Share(1 / 10)  # there are two, so that one is read while the other is used
BUCKET_COUNTS = Share(1 / 16)  # the threads' counters, while edges are grouped by source block
REQUEST_LISTS = Share(1 / 8, 32 * MiB)  # the shuffle's, so that each is worth a write when full
SHUFFLE_WRITE = Share(1 / 32, MiB)  # rows on their way to a run, which stay in the CPU's cache
SHUFFLE_TABLE = Share(1 / 64, MiB)  # a batch of requests; the sources that a page has seen
FREE_DISK = Share(3 / 4)  # of the file system, for a strategy's scratch; others write there too
KERNEL_SCRATCH = Share(1 / 4)  # C kernels run on fewer threads if their scratch would take more
KERNEL_TABLE = Share(1 / 8)  # a look-up table; each thread has its gradient, in double precision
KERNEL_BATCH = Share(1 / 8, 32 * MiB)  # for the other back ends, which adapt to what they get
STAGING = Share(1 / 4)  # pinned RAM through which pages reach a GPU
WIDEST_ROW = Share(1 / 512, 1 << 14)  # in elements: a few rows of every input must fit in a page

# Cached tiles, as parts of what the source fields leave.

TILE_BUILDER = Share(3 / 8)  # one thread's buffers, which bound the length of a stripe
TILE_BUILDERS = Share(3 / 4)  # each thread builds stripes of its own if they all fit in this
NEW_STRIPE_OF_TILES = Share(1 / 4)  # a stripe's rows and states, so that several fit side by side
STRIPE_OF_TILES = Share(1 / 3)  # the same for a later pass, whose rows may be a little wider

# Traversals, as parts of what the nodes' values leave.

TRAVERSED_EDGES = Share(15 / 16)  # nothing else runs meanwhile, and any line may be needed again
WHOLE_EDGE_ARRAY = Share(3 / 4)  # of those, for one array where not all fit: the offsets come first
CURSOR_BUFFERS = Share(1 / 2)  # of what is left then; the lines that are kept have the rest
PIECE_OF_TILES = Share(1 / 16)  # one read; longer ones gain less than keeping tiles in the memory

# Routines.

STREAM_BUFFER = Share(1 / 8, 4 * MiB)  # one of the few buffers of work that streams
PANEL_BUFFER = Share(1 / 256, 64 * KiB)  # to read a value in panels; a kernel may read many
SPAN_BUFFER = Share(1 / 32, 256 * KiB)  # each view has one, for reads that skip elements
SPOOL = Share(1 / 32, MiB)  # rows of unknown number wait in RAM, so that a few need no file
SORT = Share(1 / 2)  # the rest is for what feeds the sort and what takes its output
TWO_SORTS = Share(1 / 3)  # each of two, where one feeds the other
SAMPLE = Share(1 / 2)  # of an index, to estimate what reading by it costs
TRANSPOSE_TILE = Share(1 / 2, 64 * MiB)  # large, so that runs are long in both layouts
MATMUL_BLOCKS = Share(1 / 4, 48 * MiB)  # the rest is for the result, and for BLAS's own panels
WHOLE_PRODUCT = Share(1 / 4, 16 * MiB)  # a tall matrix beyond this is multiplied page by page
TALL_PAGES = Share(1 / 16)  # those of all threads; a kernel may read several products
LEFT_BY_OPERAND = Share(1 / 2, 48 * MiB)  # what using a matrix in place must leave for those blocks
GATHERED_TABLE = Share(1 / 2)  # rows are taken in memory from a table up to this size
LEFT_BY_TABLE = Share(1 / 4)  # what using a larger one in place must leave to work with
DEVICE_ROUTINE = Share(3 / 4)  # operands and result; Torch needs some scratch besides
NEIGHBOURS = Share(1 / 3)  # a search's result, and a batch of it, beside the tree
FOUND_EDGES = Share(1 / 4)  # those met while counting are kept, which saves a second search
SHARD = Share(1 / 4)  # a rank's renumbered rows are in RAM whole, or not at all
CONVERSION = Share(1 / 64)  # a buffer for values on their way to a file of another byte order
ZARR_CHUNK = Share(1 / 32, MiB)  # its encoder makes several copies of it
DECODED_CHUNKS = Share(1 / 2)  # all the Zarr chunks that a read has under way
READER_SCRATCH = Share(1 / 32)  # of all threads that fill one array: malloc may keep it

# Algorithms in C, as parts of what their arrays for each node leave.

THREAD_STATES = Share(1 / 2)  # they run on fewer threads if the threads' own arrays would take more
SWEPT_PAGES = Share(1 / 3, 18 * MiB)  # the one in use and those read ahead
TALLY_TABLES = Share(1 / 3)  # all threads'; rows that are too long for them take turns
CONTRACTED_PAGES = Share(1 / 8, 24 * MiB)  # their edges are listed again, at four times the size
CONTRACTING_SORT = Share(3 / 4)  # of that list; the rest is for the coarser graph's buffers
KEPT_PAGES = Share(7 / 8)  # these save reading in the next sweep; the rest is for small buffers
UNSORTED_EDGES = Share(1 / 16, 12 * MiB)  # pages on their way to a sort; their keys take as much
LONE_SORT = Share(7 / 8)  # that sort, since all else has its buffers by then
BLOCK_OF_LISTS = Share(2 / 3)  # each block of a triangle count reads all the later lists again
LATER_LISTS = Share(3 / 4, 18 * MiB)  # their pages, in what the block leaves
WHOLE_ROWS = Share(3 / 4)  # larger rows are laid out by degree before they are peeled

# Random access.

ROW_CACHE = Share(7 / 8)  # the most that one takes, whatever its room; its readers need the rest
SECTOR_CHECKSUMS = Share(1 / 4)  # of a cache; with less room, each covers a longer sector
USE_COUNTS = Share(1 / 2)  # of a cache: a byte for each row, before it keeps the popular ones
CACHE_LINE = Share(1 / 32, 64 * KiB)  # of a cache, for all its readers: each has a buffer for one
READ_BUFFERS = Share(1 / 16)  # those of all its readers, which bound the longest read
MISSED_ROWS = Share(1 / 4, 64 * MiB)  # the requests that are sorted together, for one sweep
GATHER_CACHE = Share(1 / 2)  # the rest is for a gather's pages, and for the steps between gathers

# Sampling. The caches, the samples and the batches divide what the first two leave.

KEPT_BY_MALLOC = Share(1 / 8, 12 * MiB)  # each of a loader's threads has a heap of its own
SAMPLING_READS = Share(1 / 16)  # the buffers and sorted requests of reads; a model's small jobs
SAMPLING_CACHES = Share(9 / 16)  # the most used rows of the graph and of its fields
SAMPLES = Share(3 / 16, 256 * MiB)  # drawn batches; the more of them, the fewer sweeps of the graph
BATCHES = Share(1 / 4, 512 * MiB)  # those that have their features too, or are getting them
LONE_CACHES = Share(13 / 16)  # where drawing and gathering take turns, those of either
SWEPT_CACHES = Share(1 / 4)  # those of a graph that does not fit: larger groups save more reads
LONE_PREFETCH = Share(1, 512 * MiB)  # of what the caches leave then
SPILLED_SAMPLES = Share(4, 4 * GiB)  # on disk; a round must outweigh filling the caches again
SPILL_INDEX = Share(1 / 64, 16 * MiB)  # what stays in memory of those batches
WHOLE_CACHE = Share(1 / 16)  # of the caches' room: an array this small is kept whole

# Importing, reshaping and exporting.

MERGED_IDS = Share(1 / 8, 8 * MiB)  # a batch of text ids; ranking it makes several copies
EDGE_PAGE = Share(1 / 16, 12 * MiB)  # edges and their temporaries, beside two sorts and their work
OUTPUT_BATCHES = Share(1 / 2)  # rows on their way to a file, with what a formatter makes of them
