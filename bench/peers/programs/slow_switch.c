/* An Ethernet switch that delays packets and drops some, for kernels that have no netem.
 * Usage: slow_switch DELAY_US DROP_ONE_IN TAP=NUMBER...
 *
 * It makes each TAP device, and then prints a line. A packet goes to the device whose NUMBER is the
 * last byte of its address. Packets are as TCP hands them over, of up to 64 KiB. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <linux/virtio_net.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { MAX_PORTS = 256, QUEUE = 2048, PACKET = 66 << 10, BURST = 8 };
static struct packet {
    int64_t due;
    ssize_t len;
    unsigned char bytes[PACKET];
} *queue[QUEUE], *spare[QUEUE];

static int64_t nanos(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int open_tap(const char *name) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, IFNAMSIZ, "%s", name);
    int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (tap < 0 || ioctl(tap, TUNSETIFF, &request) ||
        ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)) {
        perror(name);
        exit(1);
    }
    return tap;
}

int main(int argc, char **argv) {
    int64_t delay = atoll(argv[1]) * 1000;
    int drop_one_in = atoi(argv[2]), ports = argc - 3, by_number[MAX_PORTS] = {0}, spares = 0;
    struct pollfd taps[MAX_PORTS];
    for (int port = 0; port < ports; port++) {
        taps[port] = (struct pollfd){open_tap(strtok(argv[3 + port], "=")), POLLIN, 0};
        by_number[atoi(strtok(NULL, "="))] = taps[port].fd;
    }
    prctl(PR_SET_TIMERSLACK, 1);
    puts("up");
    fflush(stdout);
    for (size_t first = 0, end = 0;;) {
        for (; first < end && queue[first % QUEUE]->due <= nanos(); first++) {
            struct packet *next = spare[spares++] = queue[first % QUEUE];
            int target = by_number[next->bytes[sizeof(struct virtio_net_hdr) + 5]];
            /* A device that is down drops it, as a switch would. */
            if (target && write(target, next->bytes, (size_t)next->len) < 0) continue;
        }
        int64_t wait = first < end ? queue[first % QUEUE]->due - nanos() : 999999999;
        struct timespec timeout = {0, wait > 0 ? wait : 0};
        if (ppoll(taps, end - first < QUEUE ? (nfds_t)ports : 0, &timeout, NULL) <= 0) continue;
        for (int port = 0; port < ports; port++)
            for (int count = 0; taps[port].revents && count < BURST && end - first < QUEUE; count++) {
                if (!spares && !(spare[spares++] = malloc(sizeof(struct packet)))) return 1;
                struct packet *next = spare[spares - 1];
                if ((next->len = read(taps[port].fd, next->bytes, PACKET)) < 0) break;
                next->due = nanos() + delay;
                if (rand() % drop_one_in) queue[end++ % QUEUE] = spare[--spares];
            }
    }
}
