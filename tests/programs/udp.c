// udp SECONDS: sends datagrams to itself on loopback. Receiving them is NET_RX's work.
#include "work.h"
#include <netinet/in.h>

static char datagram[64];

FRAME void ping(int socket) {
    spin(1);
    call_kernel(SYS_write, socket, (long)datagram, sizeof datagram);
}

FRAME void pong(int socket) {
    spin(1);
    call_kernel(SYS_read, socket, (long)datagram, sizeof datagram);
}

int main(int argc, char **argv) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int self = socket(AF_INET, SOCK_DGRAM, 0);
    if (bind(self, (void *)&address, length) || getsockname(self, (void *)&address, &length) ||
        connect(self, (void *)&address, length)) {
        perror("loopback");
        return 1;
    }
    ready();
    while (cpu_seconds() < atof(argv[1])) {
        for (int round = 0; round < 100; round++) {
            ping(self);
            pong(self);
        }
    }
}
