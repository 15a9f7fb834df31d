<!-- Made up: a dump with a dual-port card, an NVSwitch, a socket interface and no NUMA id. -->
<system version="1">
  <cpu numaid="0" affinity="00000000,0000ffff" arch="x86_64">
    <pci busid="0000:16:00.0" class="0x060400" link_speed="32.0 GT/s PCIe" link_width="16">
      <pci busid="0000:1b:00.0" class="0x030200" vendor="0x10de" device="0x2330" link_speed="32.0 GT/s PCIe" link_width="16">
        <gpu dev="1" sm="90" rank="0" gdr="1">
          <nvlink target="0000:05:00.0" count="18" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:18:00.0" class="0x020000" vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_0" dev="0" speed="200000" port="1" guid="0x11223344aabbccdd" gdr="1"/>
          <net name="mlx5_1" dev="1" speed="200000" port="1" guid="0x11223344aabbccdd" gdr="1"/>
        </nic>
      </pci>
    </pci>
    <pci busid="0000:05:00.0" class="0x068000" vendor="0x10de" device="0x22a3"/>
    <pci busid="0000:03:00.0" class="0x030000" vendor="0x1a03" device="0x2000"/>
  </cpu>
  <cpu numaid="-1" affinity="00000001,ffff0000">
    <pci busid="0000:9b:00.0" class="0x030200" vendor="0x10de" device="0x2330" link_speed="" link_width="0">
      <gpu dev="0" sm="90" rank="1" gdr="1"/>
    </pci>
    <pci busid="0000:9c:00.0" class="0x020000" vendor="0x8086" device="0x1521">
      <nic>
        <net name="eno1" dev="2" speed="1000" port="0" guid="0x2" gdr="0"/>
      </nic>
    </pci>
  </cpu>
</system>
