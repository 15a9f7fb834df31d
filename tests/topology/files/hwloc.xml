<?xml version="1.0" encoding="UTF-8"?>
<!-- Made up: a switch with a GPU and a NIC that is down, and a second NIC at another host bridge. -->
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" cpuset="0x000000ff" nodeset="0x00000003">
    <info name="HostName" value="node01"/>
    <object type="Package" cpuset="0x0000000f" nodeset="0x00000001">
      <object type="NUMANode" os_index="0" cpuset="0x0000000f" nodeset="0x00000001"/>
      <object type="Bridge" bridge_type="0-1">
        <object type="Bridge" bridge_type="1-1" pci_busid="0000:10:01.0">
          <object type="Bridge" bridge_type="1-1" pci_busid="0000:11:00.0" pci_link_speed="63.015385">
            <object type="Bridge" bridge_type="1-1" pci_busid="0000:12:00.0">
              <object type="PCIDev" pci_busid="0000:13:00.0" pci_type="0302 [10de:2330] [10de:0000] a1" pci_link_speed="63.015385"/>
            </object>
            <object type="Bridge" bridge_type="1-1" pci_busid="0000:12:01.0">
              <object type="PCIDev" pci_busid="0000:14:00.0" pci_type="0200 [15b3:1021] [15b3:0000] 00" pci_link_speed="63.015385">
                <object type="OSDev" name="eth2" osdev_type="2"/>
                <object type="OSDev" name="mlx5_0" osdev_type="3">
                  <info name="Port1State" value="1"/>
                </object>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1">
        <object type="PCIDev" pci_busid="0000:30:00.0" pci_type="0200 [15b3:1021] [15b3:0000] 00">
          <object type="OSDev" name="mlx5_1" osdev_type="3">
            <info name="Port1State" value="4"/>
          </object>
        </object>
        <object type="PCIDev" pci_busid="0000:30:01.0" pci_type="0300 [1002:515e] [0000:0000] 02"/>
      </object>
    </object>
    <object type="Package" cpuset="0x000000f0" nodeset="0x00000002">
      <object type="NUMANode" os_index="1" cpuset="0x000000f0" nodeset="0x00000002"/>
      <object type="Bridge" bridge_type="0-1">
        <object type="PCIDev" pci_busid="0000:90:00.0" pci_type="1200 [1002:74a1] [1002:0000] 00"/>
        <object type="PCIDev" pci_busid="0000:90:01.0" pci_type="0200 [8086:1521] [8086:0000] 01">
          <object type="OSDev" name="eno1" osdev_type="2"/>
        </object>
      </object>
    </object>
  </object>
</topology>
