// The load generator of benchlib/visits.py: whole visits, started at a fixed rate, on keep-alive connections.
//
// A visit has no cookie at first, logs in on its fourth request, writes on two later ones and ends
// without a logout. Each line on standard input prints and resets the statistics, and the end of the
// input stops the load. The first failed request exits with status 1.
package main

import (
	"bufio"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"sort"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	requestsPerVisit    = 20
	loginIndex          = 3
	writeInterval       = 8
	connectionsPerProxy = 64
	responseTimeout     = 5 * time.Second
	browserHeaders      = "Host: shop.test\r\nUser-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/130\r\n" +
		"Accept: text/html,*/*\r\nAccept-Language: en\r\nAccept-Encoding: gzip, br\r\n"
)

var (
	proxyPorts    = flag.String("ports", "", "comma-separated proxy ports on 127.0.0.1")
	requestRate   = flag.Int("rate", 5000, "requests per second")
	visitDuration = flag.Duration("visit-duration", 10*time.Second, "duration of one visit")
	isSessionless = flag.Bool("sessionless", false, "request /plain only")

	pools      []chan *connection
	attributes = `{"attr0":"` + strings.Repeat("x", 100) + `","attr1":"` + strings.Repeat("y", 100) + `"}`
	mutex      sync.Mutex
	latencies  []time.Duration
)

type connection struct {
	net.Conn
	reader *bufio.Reader
}

func exitOnError(err error) {
	if err != nil {
		log.Fatalf("a request failed: %v", err)
	}
}

// sendRequest returns the cookie that the response sets, or "".
func sendRequest(pool chan *connection, target, headers string) (cookie string) {
	client := <-pool
	defer func() { pool <- client }()
	exitOnError(client.SetDeadline(time.Now().Add(responseTimeout)))
	_, err := io.WriteString(client, "GET "+target+" HTTP/1.1\r\n"+browserHeaders+headers+"\r\n")
	exitOnError(err)
	statusLine, err := client.reader.ReadString('\n')
	exitOnError(err)
	if !strings.HasPrefix(statusLine, "HTTP/1.1 200") {
		log.Fatalf("expected status 200 for %s, got %q", target, statusLine)
	}
	for bodyLength := 0; ; {
		line, err := client.reader.ReadString('\n')
		exitOnError(err)
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		switch strings.ToLower(name) {
		case "content-length:":
			bodyLength, err = strconv.Atoi(value)
			exitOnError(err)
		case "set-cookie:":
			cookie, _, _ = strings.Cut(value, ";")
		case "":
			_, err = client.reader.Discard(bodyLength)
			exitOnError(err)
			return cookie
		}
	}
}

func runVisit(visitIndex int) {
	cookieHeader, startTime := "", time.Now()
	for index := 0; index < requestsPerVisit; index++ {
		time.Sleep(time.Until(startTime.Add(*visitDuration * time.Duration(index) / requestsPerVisit)))
		target, headers := "/read", cookieHeader
		switch {
		case *isSessionless || index < loginIndex:
			target = "/plain"
		case index == loginIndex:
			target, headers = "/login?user=user"+strconv.Itoa(visitIndex), headers+"X-Attributes: "+attributes+"\r\n"
		case index%writeInterval == 0:
			target = "/write"
		}
		sendTime := time.Now()
		cookie := sendRequest(pools[(visitIndex+index)%len(pools)], target, headers)
		latency := time.Since(sendTime)
		if cookie != "" {
			cookieHeader = "Cookie: theme=dark; " + cookie + "\r\n"
		} else if !*isSessionless && (index == 0 || index == loginIndex) {
			log.Fatalf("the response to %s has no Set-Cookie header", target)
		}
		mutex.Lock()
		latencies = append(latencies, latency)
		mutex.Unlock()
	}
}

func startVisits() {
	visitInterval := time.Second * requestsPerVisit / time.Duration(*requestRate)
	for visitIndex, startTime := 0, time.Now(); ; visitIndex++ {
		// Irregular offsets keep the requests of different visits from arriving simultaneously.
		offset := visitInterval * time.Duration(visitIndex*7919%1000) / 1000
		time.Sleep(time.Until(startTime.Add(time.Duration(visitIndex)*visitInterval + offset)))
		go runVisit(visitIndex)
	}
}

// printStatistics prints the request count, and the median and p99 latency in microseconds.
func printStatistics() {
	mutex.Lock()
	samples := latencies
	latencies = nil
	mutex.Unlock()
	if len(samples) == 0 {
		log.Fatal("no request has completed")
	}
	sort.Slice(samples, func(left, right int) bool { return samples[left] < samples[right] })
	fmt.Println(len(samples), samples[len(samples)/2].Microseconds(), samples[len(samples)*99/100].Microseconds())
}

func main() {
	log.SetFlags(0)
	flag.Parse()
	for _, port := range strings.Split(*proxyPorts, ",") {
		pool := make(chan *connection, connectionsPerProxy)
		for len(pool) < cap(pool) {
			socket, err := net.Dial("tcp", "127.0.0.1:"+port)
			exitOnError(err)
			pool <- &connection{socket, bufio.NewReader(socket)}
		}
		pools = append(pools, pool)
	}
	go startVisits()
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		printStatistics()
	}
}
