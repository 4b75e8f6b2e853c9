"""One thread for each iteration. A kernel takes its arrays, and then the extents of its index space."""

from benchmarks.loops.ours import DIFFUSION, DT, MOST_ESCAPES, RATE, VOLATILITY

OPTIONS = {"fast": ("--use_fast_math",), "exact": ("--fmad=false",)}
"""How CUDA C is compiled to compute as Treadle does in each of its maths."""

SOURCE = f"""
#define RATE {RATE}f
#define VOLATILITY {VOLATILITY}f
#define DIFFUSION {DIFFUSION}f
#define DT {DT}f
#define MOST_ESCAPES {MOST_ESCAPES}
#define KERNEL extern "C" __global__ void
#define IN const float* __restrict__
#define OUT float* __restrict__
#define AT(axis) (int)(blockIdx.axis * blockDim.axis + threadIdx.axis)
"""
SOURCE += """
__device__ float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }

KERNEL black_scholes(IN price, IN strike, IN years, OUT call, int n) {
    int i = AT(x);
    if (i >= n) return;
    float spread = VOLATILITY * sqrtf(years[i]);
    float d1 = (logf(price[i] / strike[i]) + (RATE + 0.5f * VOLATILITY * VOLATILITY) * years[i]) / spread;
    call[i] = price[i] * normal_cdf(d1) - strike[i] * expf(-RATE * years[i]) * normal_cdf(d1 - spread);
}

KERNEL mandelbrot(int* escapes, int h, int w) {
    int i = AT(y), j = AT(x), n = 0;
    if (i >= h || j >= w) return;
    float cx = 3.0f * j / w - 2.0f, cy = 2.0f * i / h - 1.0f, x = 0.0f, y = 0.0f;
    while (n < MOST_ESCAPES && x * x + y * y <= 4.0f) {
        float next = x * x - y * y + cx;
        y = 2.0f * x * y + cy;
        x = next;
        n++;
    }
    escapes[i * w + j] = n;
}

KERNEL heat(IN u, OUT out, int d, int h, int w) {
    int i = AT(z), j = AT(y), k = AT(x), at = (i * h + j) * w + k;
    if (i < 1 || j < 1 || k < 1 || i >= d - 1 || j >= h - 1 || k >= w - 1) return;
    float around = u[at - h * w] + u[at + h * w] + u[at - w] + u[at + w] + (u[at - 1] + u[at + 1]);
    out[at] = u[at] + DIFFUSION * (around - 6.0f * u[at]);
}

KERNEL csr(const int* __restrict__ starts, const int* __restrict__ columns, IN values, IN x, OUT out, int n) {
    int i = AT(x);
    if (i >= n) return;
    float total = 0.0f;
    for (int k = starts[i]; k < starts[i + 1]; k++) total += values[k] * x[columns[k]];
    out[i] = total;
}

KERNEL pairwise(IN points, OUT out, int n, int unused, int dimensions) {
    int i = AT(y), j = AT(x);
    if (i >= n || j >= n) return;
    float total = 0.0f;
    for (int k = 0; k < dimensions; k++) {
        float difference = points[i * dimensions + k] - points[j * dimensions + k];
        total += difference * difference;
    }
    out[i * n + j] = sqrtf(total);
}

struct __align__(16) Particle { float3 position, velocity; float mass, age; };

KERNEL particles(Particle* each, int n) {
    int i = AT(x);
    if (i >= n) return;
    Particle p = each[i];
    float pull = DT / p.mass;
    p.velocity.x -= p.position.x * pull; p.velocity.y -= p.position.y * pull;
    p.velocity.z -= p.position.z * pull;
    p.position.x += p.velocity.x * DT; p.position.y += p.velocity.y * DT; p.position.z += p.velocity.z * DT;
    p.age += DT;
    each[i] = p;
}
"""
